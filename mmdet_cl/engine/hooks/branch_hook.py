"""Connects a ``FrozenBranchDetector`` to the runner."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.registry import HOOKS
from mmengine.runner import Runner

from ...annotations import read_annotations
from ...models.detectors.frozen_branch import has_composite_keys
from ...optimization import convert_modules, set_precision
from ...utils.errors import InputError
from ..branch_fitting import (
    check_boxes,
    check_objects,
    fit_verifier,
    load_encoder,
    mine_negatives,
    select_shared_parts,
)
from ..step_data import unwrap_dataset
from .continual_hook import ContinualHook, LoadedCheckpoint, broadcast_buffers
from .step_hook import unwrap_model


@HOOKS.register_module()
class BranchHook(ContinualHook):
    """Loads a ``FrozenBranchDetector``'s weights and fits its verifier.

    Args:
        context: As for ``StepHook``.
        test_pipeline: The pipeline of the images that the verifier embeds.
        shared: The last part that the new branch shares, or ``'auto'``.
        checkpoint: The weights of the verifier's encoder, unless the previous
            model has them. With None, the new classes are not verified.
        negatives: A label file of images without any added class.
    """

    def __init__(
        self,
        context: Mapping,
        test_pipeline: Sequence[dict],
        shared: str = 'auto',
        checkpoint: str | None = None,
        negatives: str | None = None,
    ) -> None:
        super().__init__(context)
        self.test_pipeline = test_pipeline
        self.shared = shared
        self.checkpoint = checkpoint
        self.negatives = negatives

    def before_run(self, runner: Runner) -> None:
        super().before_run(runner)
        if self.context.fast_path:
            convert_modules(unwrap_model(runner.model))

    def check_keys(self, model: Any, keys: list[str]) -> None:
        if not has_composite_keys(keys):
            raise InputError(
                'The checkpoint has no branches, but the method is `branch`. '
                'Set continual.method to the method that trained it.'
            )

    def start_training(
        self, runner: Runner, model: Any, resumed: LoadedCheckpoint | None
    ) -> None:
        context = self.context
        dataset = unwrap_dataset(runner.train_dataloader.dataset)
        check_boxes(dataset.num_unboxed)
        self._dataset = dataset.with_pipeline(self.test_pipeline)
        check_objects(model, self._dataset)
        # Read now, so that invalid sources raise before training.
        self._negative_sources = dict(context.replay_images)
        if self.negatives:
            images = read_annotations(self.negatives).images
            self._negative_sources['negatives'] = images
        set_precision(model, context.precision, in_training=True)
        if not resumed:
            model.load_previous_weights(
                context.previous_checkpoint, context.classes
            )
            shared = self.shared
            if shared == 'auto':
                shared = select_shared_parts(model, self._dataset)
            model.branches[-1].share(shared)
            # Again, for the proxies that have replaced the shared parts.
            set_precision(model, context.precision, in_training=True)
            if self.checkpoint:
                load_encoder(model, self.checkpoint)
                fit_verifier(model, self._dataset)
        runner.logger.info(f'The branch shares: {model.branches[-1].shared}.')
        # Wrap again, since sharing changes the parameters that DDP tracks.
        wrapper_cfg = runner.cfg.get('model_wrapper_cfg')
        runner.model = runner.wrap_model(wrapper_cfg, model.train())

    def before_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        """Do nothing: a branch's loss is independent of the iteration."""

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        # Before the last checkpoint is saved.
        if self.checkpoint and runner.iter + 1 == runner.max_iters:
            model = unwrap_model(runner.model)
            broadcast_buffers(model)
            base, learned = model.label_maps[0], model.label_maps[-1]
            mine_negatives(
                model,
                self._dataset,
                self._negative_sources,
                {*base} - {*learned},
            )

    def after_train(self, runner: Runner) -> None:
        broadcast_buffers(runner.model)
