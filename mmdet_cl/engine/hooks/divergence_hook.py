"""Stops a run whose loss or weights are not finite."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...utils.errors import InputError


def _raise_divergence(runner: Runner, name: str) -> None:
    raise InputError(
        f'Training diverged: by iteration {runner.iter + 1}, {name} is not '
        'finite. No checkpoint is saved. Try a lower learning rate.'
    )


class DivergenceHook(Hook):
    """Checks every loss, and the weights of every checkpoint to be saved."""

    priority = 'VERY_HIGH'  # before anything is saved

    def after_train_iter(
        self, runner: Runner, *_: Any, outputs: Any = None, **__: Any
    ) -> None:
        # mmengine reads it back from the device anyway, to log it.
        if not outputs['loss'].isfinite():
            _raise_divergence(runner, 'the loss')

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        for key, tensor in checkpoint['state_dict'].items():
            if not tensor.isfinite().all():
                _raise_divergence(runner, key)
