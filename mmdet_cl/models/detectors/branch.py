"""A copy of a frozen detector that detects the classes of one step."""

import copy
from contextlib import ExitStack
from typing import Any, Self

from mmdet.structures import SampleList
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...utils.config_dicts import iterate_dicts
from ..detector_config import build_detector
from ..instances import add_semantic_target
from .shared_module import SharedModule

# The parts that a branch shares, by the name of the last one.
SHARED_PARTS = {
    'none': (),
    'backbone': ('backbone',),
    'neck': ('backbone', 'neck'),
}


class Branch(nn.Module):
    """A detector of the frozen one's architecture, for other classes.

    It shares nothing until :meth:`share` is called, or a state dict is loaded
    that lacks the shared parts.

    Args:
        detector_cfg: The config of the frozen detector.
        frozen: The frozen detector.
        num_classes: The number of classes in the branch's step.
        keep_old_labels: Whether its objects also keep the labels that the
            frozen detector and earlier branches give them.
    """

    def __init__(
        self,
        detector_cfg: dict,
        frozen: nn.Module,
        num_classes: int,
        keep_old_labels: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.keep_old_labels = keep_old_labels
        self.shared = 'none'
        self._detector_cfg = _build_branch_config(detector_cfg, num_classes)
        self.detector = build_detector(self._detector_cfg, num_classes)
        # In a tuple, so that its tensors are not saved or moved twice.
        self._frozen = (frozen,)

    def share(self, shared: str) -> None:
        """Use the frozen detector's parts, up to a key of SHARED_PARTS."""
        self.shared = shared
        for name in SHARED_PARTS[shared]:
            if getattr(self._frozen[0], name, None) is not None:
                setattr(
                    self.detector, name, SharedModule(self._frozen[0], name)
                )
        # TridentNet repeats its targets for each of the backbone's dilations,
        # of which a backbone in eval mode runs one.
        if (
            shared != 'none'
            and vars(self.detector).get('test_branch_idx', -1) >= 0
        ):
            self.detector.num_branch = 1

    def loss(self, batch_inputs: Tensor, samples: SampleList) -> dict:
        """Return the detector's loss, for ``samples`` with its own labels."""
        for sample in samples:
            add_semantic_target(self.detector, sample)
        with ExitStack() as stack:
            for module in self.modules() if len(samples) == 1 else ():
                if isinstance(module, _BatchNorm) and module.training:
                    hook = module.register_forward_pre_hook(_select_statistics)
                    stack.enter_context(hook)
                    stack.callback(module.train)
            return self.detector.loss(batch_inputs, samples)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # On the frozen features, the frozen statistics still apply.
        for module in self.modules() if self.shared != 'none' else ():
            if isinstance(module, _BatchNorm):
                module.eval()
        return self

    def find_class_keys(self) -> list[str]:
        """Return the state-dict keys whose shapes depend on the classes."""
        branch_weights = self.detector.state_dict()
        keys = _find_resized_keys(branch_weights, self._frozen[0].state_dict())
        if not keys:  # the frozen detector has the same number of classes
            reference = build_detector(
                self._detector_cfg, self.num_classes + 1
            )
            keys = _find_resized_keys(branch_weights, reference.state_dict())
        return keys

    def copy_frozen_weights(self) -> None:
        """Copy every tensor that does not depend on the classes."""
        branch_weights = self.detector.state_dict()
        keys = branch_weights.keys() - self.find_class_keys()
        frozen = self._frozen[0].state_dict()
        branch_weights.update({key: frozen[key] for key in keys})
        self.detector.load_state_dict(branch_weights)

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        detector_prefix = f'{prefix}detector.'
        stored_parts = {
            key.removeprefix(detector_prefix).partition('.')[0]
            for key in state_dict
            if key.startswith(detector_prefix)
        }
        if stored_parts and 'backbone' not in stored_parts:
            self.share('backbone' if 'neck' in stored_parts else 'neck')
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _build_branch_config(detector_cfg: dict, num_classes: int) -> dict:
    """Return ``detector_cfg`` without what is specific to the old classes."""
    cfg = copy.deepcopy(detector_cfg)
    for part in iterate_dicts(cfg):
        part.pop('capacity', None)  # a branch never grows
        loss = part.get('loss_cls') or {}
        if isinstance(weights := loss.get('class_weight'), list | tuple):
            count = part.get('num_classes', 0)
            loss['class_weight'] = [*[1.0] * count, *weights[count:]]
    # A DETR selects its detections from all pairs of a query and a class.
    if 'num_queries' in cfg and 'max_per_img' in (cfg.get('test_cfg') or {}):
        cfg['test_cfg']['max_per_img'] = min(
            cfg['test_cfg']['max_per_img'], cfg['num_queries'] * num_classes
        )
    return cfg


def _select_statistics(norm: nn.Module, args: tuple) -> None:
    """Use running statistics for one value a channel, which torch rejects."""
    norm.training = args[0].numel() > args[0].size(1)


def _find_resized_keys(weights: dict, other: dict) -> list[str]:
    return [
        key
        for key, tensor in weights.items()
        if key not in other or other[key].shape != tensor.shape
    ]
