"""Keeps checkpoints loadable with ``weights_only=True``."""

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...checkpoints.files import to_builtin_types


@HOOKS.register_module()
class PlainCheckpointHook(Hook):
    """Reduces each checkpoint to tensors and plain values as it is saved.

    From torch 2.6, mmengine cannot open its own checkpoints otherwise.
    """

    priority = 'LOWEST'  # after every hook that adds to the checkpoint

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        # The weights are plain already, and carry their layers' versions.
        for key in checkpoint.keys() - {'state_dict'}:
            checkpoint[key] = to_builtin_types(checkpoint[key], key)
        hub = checkpoint['message_hub']
        hub['resumed_keys'] = {
            key: resumed
            for key, resumed in hub['resumed_keys'].items()
            if key in hub['runtime_info']
        }
