"""The hooks of ``add``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import BaseLoop, Runner
from torch.nn.modules.batchnorm import _BatchNorm

from ...reporting.addition import format_plan, format_summary
from ..addition.outputs import write_model, write_summary
from .step_hook import StepHook, unwrap_model


@HOOKS.register_module()
class FreezeBatchNormHook(Hook):
    """Keeps batch-norm layers in eval mode, preserving their statistics."""

    def before_train(self, runner: Runner) -> None:
        modules = runner.model.modules()
        self._norms = [x for x in modules if isinstance(x, _BatchNorm)]

    def before_train_iter(self, *args: Any, **kwargs: Any) -> None:
        for norm in self._norms:
            norm.eval()


@HOOKS.register_module()
class AdditionHook(StepHook):
    """Writes the final model, and compares it with the previous one.

    Args:
        context: As for ``StepHook``.
        config: The text of the new model's config.
        out_dir: The directory of the config, checkpoint and summary.
        header: The keys of the summary that are known before training.
        tree: The class hierarchy of the head, if it has one.
    """

    priority = 'LOW'  # after the progress bar of training is closed

    def __init__(
        self,
        context: Mapping,
        config: str,
        out_dir: str,
        header: dict,
        tree: Mapping | None = None,
    ) -> None:
        super().__init__(context)
        self.config = config
        self.out_dir = Path(out_dir)
        self.header = header
        self.tree = tree

    def before_run(self, runner: Runner) -> None:
        # `load_from` initialised the user's own training. tools/test.py passes
        # its checkpoint the same way, but builds no training loop.
        if isinstance(runner._train_loop, BaseLoop) and not runner._resume:
            runner._load_from = None

    def before_train(self, runner: Runner) -> None:
        runner.logger.info(
            f'{format_plan(self.header)} That replaces the datasets, '
            'optimiser and schedule of the config.'
        )

    def after_train(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        if runner.rank == 0:
            write_model(self.out_dir, model, self.context.classes, self.config)
        previous = model.build_previous_model(self.context.previous_checkpoint)
        models = previous.to(next(model.parameters()).device), model
        for detector in models:
            self.prepare_prediction(detector)
        if summary := write_summary(
            self.out_dir,
            self.header,
            models,
            runner.test_dataloader,
            self.tree,
        ):
            runner.logger.info(f'\n{format_summary(summary)}')
