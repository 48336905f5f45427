"""Connects a step's wrapper detector to the runner."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmdet.registry import HOOKS
from mmengine.dist import broadcast
from mmengine.runner import Runner
from torch import nn

from ...checkpoints.files import CHECKPOINT_FORMAT, get_checkpoint_classes
from ...models import build_adapter
from ...optimization.runtime_setup import fuse_optimizer, retain_freed_memory
from ...utils.errors import InputError, format_names
from ..step_data import build_step_data, check_image_labels, fork_seeded_rng
from .step_hook import StepHook, unwrap_model


class LoadedCheckpoint(NamedTuple):
    """The fields to validate of a checkpoint that the runner loaded."""

    classes: tuple[str, ...] | None
    keys: list[str]
    term_states: dict[str, dict]
    previous_sha256: str | None


def broadcast_buffers(model: nn.Module) -> None:
    """Broadcast the buffers of ``model`` from rank 0, which saves them."""
    for buffer in model.buffers():
        broadcast(buffer)


@HOOKS.register_module()
class ContinualHook(StepHook):
    """Passes the previous model, data and iteration to the wrapper detector.

    It also checks that a loaded checkpoint belongs to the step. The previous
    model is loaded just before training: after ``init_weights``, which would
    overwrite it, and never for testing.
    """

    priority = 'VERY_HIGH'  # before hooks that copy or average the weights

    def __init__(self, context: Mapping) -> None:
        super().__init__(context)
        self._loaded: LoadedCheckpoint | None = None
        self._previous_sha256: str | None = None

    def before_run(self, runner: Runner) -> None:
        if self.context.fast_path:
            retain_freed_memory()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        # Checked later, when the phase (training or testing) is known.
        meta = checkpoint.get('meta', {}).get('continual', {})
        self._loaded = LoadedCheckpoint(
            get_checkpoint_classes(checkpoint),
            list(checkpoint.get('state_dict', checkpoint)),
            checkpoint.get('term_states', {}),
            meta.get('previous_sha256'),
        )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint['meta']['continual'] = dict(
            format=CHECKPOINT_FORMAT,
            scenario=self.context.scenario.to_dict(),
            step=self.context.step,
            previous_sha256=self._previous_sha256,
        )
        terms = getattr(unwrap_model(runner.model), 'terms', {})
        checkpoint['term_states'] = {
            name: state
            for name, term in terms.items()
            if (state := term.state_dict())
        }

    def before_test(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        if self._loaded:
            self._check_classes(self._loaded.classes)
            self.check_keys(model, self._loaded.keys)
        self.prepare_prediction(model)

    def before_val(self, runner: Runner) -> None:
        broadcast_buffers(runner.model)
        self.before_test(runner)

    def check_keys(self, model: Any, keys: list[str]) -> None:
        """Raise if the state-dict ``keys`` do not match ``model``."""
        if any(key.startswith('branches.') for key in keys):
            raise InputError(
                'The checkpoint has branches. Set continual.method=branch.'
            )
        build_adapter(model.student, model.detector_cfg).check_layout(keys)

    def before_train(self, runner: Runner) -> None:
        loaded, self._loaded = self._loaded, None
        resumed = loaded if runner.iter > 0 else None
        if resumed:
            self._check_classes(resumed.classes)
        elif loaded and self.context.from_previous:
            raise InputError(
                f'Step {self.context.step} starts from `continual.previous`, '
                'so `load_from` would have no effect. Set it to None.'
            )
        if self.context.from_previous:
            self._check_previous(runner.work_dir, resumed)
        if self.context.fast_path:
            fuse_optimizer(runner.optim_wrapper)
        self.start_training(runner, unwrap_model(runner.model), resumed)

    def start_training(
        self, runner: Runner, model: Any, resumed: LoadedCheckpoint | None
    ) -> None:
        """Start ``model`` from the previous step, unless it is ``resumed``."""
        context, loader = self.context, runner.train_dataloader
        previous = (
            context.previous_checkpoint if context.from_previous else None
        )
        if previous and not resumed:
            model.load_previous_weights(previous, context.classes)
        source = resumed or previous
        pair = model.start_training(
            context.old_classes,
            context.new_classes,
            previous,
            source and source.term_states,
            context.precision,
        )
        check_image_labels(loader.dataset, pair.adapter)
        data = build_step_data(
            loader, model, runner.max_iters, context.replay_images
        )
        with fork_seeded_rng(runner.seed + runner.rank):
            for term in model.terms.values():
                term.preview(pair, data)

    def before_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        unwrap_model(runner.model).progress.update(
            iteration=runner.iter, max_iters=runner.max_iters
        )

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        for term in unwrap_model(runner.model).terms.values():
            term.after_update()

    def after_train(self, runner: Runner) -> None:
        broadcast_buffers(runner.model)
        unwrap_model(runner.model).finish_training()

    def _check_previous(
        self, work_dir: str, resumed: LoadedCheckpoint | None
    ) -> None:
        previous = self.context.previous_checkpoint
        directory = Path(previous.path).expanduser().resolve().parent
        if directory == Path(work_dir).resolve():
            raise InputError(
                f"This step's checkpoints could replace {previous.path}, "
                'which is in the same directory. Use a separate --work-dir.'
            )
        if resumed and resumed.previous_sha256 != previous.sha256:
            raise InputError(
                f'{previous.path} is not the checkpoint from which the '
                'resumed run started. Restore that file, or start the step '
                'again.'
            )
        self._previous_sha256 = previous.sha256

    def _check_classes(self, classes: tuple[str, ...] | None) -> None:
        """Reject other ``classes``; mmengine would only skip the head."""
        expected, scenario = self.context.classes, self.context.scenario
        if not classes or classes == expected:
            return
        message = (
            f'The checkpoint has {len(classes)} classes '
            f'({format_names(classes)}), but step {self.context.step} has '
            f'{len(expected)} ({format_names(expected)}).'
        )
        for step in range(len(scenario)):
            if classes == scenario.seen_classes(step):
                message += f' It belongs to continual.step={step}.'
        raise InputError(message)
