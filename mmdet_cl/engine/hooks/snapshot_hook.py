"""Intermediate weights, for curves of accuracy against iterations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...utils.errors import InputError


@HOOKS.register_module()
class SnapshotHook(Hook):
    """Saves the weights alone after each of ``iters`` but the last."""

    priority = 'VERY_LOW'  # after hooks that change or average the weights

    def __init__(self, iters: Sequence[int]) -> None:
        if not isinstance(iters, list | tuple) or not all(
            type(count) is int and count > 0 for count in iters
        ):
            raise InputError(
                '`continual.curve` is a list of iterations such as '
                f'[100, 200], but got {iters!r}.'
            )
        self.iters = iters

    @staticmethod
    def list_snapshots(work_dir: Path) -> list[Path]:
        """Return the snapshots in ``work_dir``, earliest first."""
        return sorted(work_dir.glob('snapshot_*.pth'))

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        iteration = runner.iter + 1
        if iteration in self.iters and iteration < runner.max_iters:
            runner.save_checkpoint(
                runner.work_dir,
                f'snapshot_{iteration:09}.pth',
                save_optimizer=False,
                save_param_scheduler=False,
                meta=dict(epoch=runner.epoch, iter=iteration),
                by_epoch=False,
            )
