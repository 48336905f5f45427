"""Which detectors can be exported."""

from typing import Any

from torch import nn

from ..models.detectors import FrozenBranchDetector
from ..utils.errors import InputError
from .suppression import convert_test_cfg

# A trace can be wrong without an error, so each of these has a test.
SUPPORTED_HEADS = (
    'ATSSHead', 'AutoAssignHead', 'CenterNetHead', 'ContinualCenterNetHead',
    'DDODHead', 'FCOSHead', 'FoveaHead', 'FreeAnchorRetinaHead', 'FSAFHead',
    'GFLHead', 'NASFCOSHead', 'RepPointsHead', 'RetinaHead', 'RetinaSepBNHead',
    'RTMDetSepBNHead', 'SSDHead', 'TOODHead', 'VFNetHead',
    'YOLOFHead', 'YOLOv2Head', 'YOLOV3Head', 'YOLOXHead',
)  # fmt: skip
_MAX_WEIGHT_MIB = 2000  # a protobuf message ends at 2 GiB


def _get_detectors(model: Any) -> list[Any]:
    is_composite = isinstance(model, FrozenBranchDetector)
    return [*model.get_detectors().values()] if is_composite else [model]


def get_heads(model: nn.Module) -> list[Any]:
    """Return the head of a dense detector, and those of its branches."""
    return [detector.bbox_head for detector in _get_detectors(model)]


def check_exportable(model: nn.Module) -> None:
    """Raise an ``InputError`` that names what ``model`` cannot export."""
    detector = _get_detectors(model)[0]
    name = type(detector).__name__
    head: Any = getattr(detector, 'bbox_head', None)
    has_masks = getattr(detector, 'mask_head', None) is not None
    if type(head).__name__ not in SUPPORTED_HEADS or has_masks:
        if head is not None:
            name += f' with {type(head).__name__}'
        raise InputError(
            f'Cannot export {name}. Export supports dense box detectors with '
            f'one of these heads: {", ".join(SUPPORTED_HEADS)}.'
        )
    if head.test_cfg.get('nms'):
        convert_test_cfg(head.test_cfg)
    if getattr(head, 'class_tree', None) or head.test_cfg.get('tree_thr'):
        raise InputError(f'Cannot export {name} with a class tree.')
    weight_mib = sum(x.nbytes for x in model.parameters()) / 2**20
    if weight_mib > _MAX_WEIGHT_MIB:
        raise InputError(
            f'Cannot export {name}: its weights take {weight_mib:.0f} MiB, '
            f'and the limit is {_MAX_WEIGHT_MIB} MiB.'
        )
