"""mmcv's NMS and soft-NMS, in operators that ONNX has."""

import sys
from functools import partial

import torch
from mmengine import ConfigDict
from torch import Tensor
from torchvision.ops import box_iou, nms

from ..utils.errors import InputError

_MAX_SOFT_NMS_STEPS = 1000
_SHARED_KEYS = {
    'type',
    'iou_threshold',
    'offset',
    'class_agnostic',
    'split_thr',
}
_KEYS = {
    'nms': _SHARED_KEYS | {'max_num'},
    'soft_nms': _SHARED_KEYS | {'sigma', 'min_score', 'method'},
}


def _apply_offset(boxes: Tensor, offset: int) -> Tensor:
    return boxes + torch.tensor([0.0, 0, offset, offset])


def apply_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    offset: int = 0,
    max_num: int = -1,
) -> tuple[Tensor, Tensor]:
    """Return what ``mmcv.ops.nms`` does, which a trace cannot record."""
    keep = nms(_apply_offset(boxes, offset), scores, iou_threshold)
    keep = keep[:max_num] if max_num > 0 else keep
    return torch.cat([boxes[keep], scores[keep][:, None]], dim=1), keep


def apply_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    step_count: int,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = 'linear',
    offset: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return the first ``step_count`` results of ``mmcv.ops.soft_nms``.

    The loop has a fixed length, so that a trace can unroll it. ``boxes`` must
    not be empty, and those with negative ``scores`` are dropped.
    """
    corners = _apply_offset(boxes, offset)
    ious = box_iou(corners, corners).nan_to_num(0)
    if method == 'gaussian':
        decays = (ious * ious / -sigma).exp()
    else:
        overlapping = 1 - ious if method == 'linear' else ious * 0
        decays = overlapping.where(ious >= iou_threshold, 1.0)
    indices = torch.arange(scores.size(0))
    # Above 0, so that a removed score of -1 stays removed after a decay of 0.
    min_score = max(min_score, torch.finfo().tiny)
    selected, selected_scores = [], []
    for _ in range(step_count):
        score, best = scores.topk(1)
        selected.append(best)
        selected_scores.append(score)
        scores = scores * decays.index_select(0, best)[0]
        scores = scores.where((scores >= min_score) & (indices != best), -1.0)
    keep, scores = torch.cat(selected), torch.cat(selected_scores)
    dets = torch.cat([boxes[keep], scores[:, None]], dim=1)
    return dets[scores >= 0], keep[scores >= 0]


def convert_test_cfg(cfg: ConfigDict) -> ConfigDict:
    """Return a head's ``test_cfg`` with a traceable NMS, or raise."""
    kind = cfg.nms.get('type', 'nms')
    if cfg.nms.keys() - _KEYS.get(kind, set()):
        raise InputError(
            f'Cannot export test_cfg.nms={dict(cfg.nms)}. Supported: '
            + '; '.join(f'{x} with {sorted(_KEYS[x])}' for x in _KEYS)
            + '.'
        )
    function = partial(apply_nms)
    if kind == 'soft_nms':
        step_count = cfg.get('max_per_img', 0)
        if not 0 < step_count <= _MAX_SOFT_NMS_STEPS:
            raise InputError(
                'To export soft-NMS, test_cfg.max_per_img must be in '
                f'[1, {_MAX_SOFT_NMS_STEPS}], got {cfg.get("max_per_img")}.'
            )
        function = partial(apply_soft_nms, step_count=step_count)
    # From `split_thr` boxes on, batched_nms would loop over their labels.
    nms_cfg = ConfigDict(cfg.nms, type=function, split_thr=sys.maxsize)
    return ConfigDict(cfg, nms=nms_cfg)
