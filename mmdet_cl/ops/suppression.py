"""NMS, its groups, and soft-NMS."""

import numpy as np
import torch
import torchvision
from torch import Tensor

from .gradients import upcast

_NAIVE, _LINEAR, _GAUSSIAN = range(3)


def _apply_offset(boxes: Tensor, offset: int) -> Tensor:
    """Add ``offset`` to x2 and y2; mmcv passes 1 for inclusive corners."""
    boxes = upcast(boxes.detach())
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)


def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int
) -> Tensor:
    """Return the indices of the kept boxes, by descending score."""
    boxes = _apply_offset(boxes, offset)
    return torchvision.ops.nms(boxes, scores.to(boxes), iou_threshold)


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Group the indices of (N, 5) ``dets`` by the box that suppresses them.

    Groups and their members are in descending order of score.
    """
    boxes = upcast(dets[:, :4])
    pending = dets[:, 4].argsort(descending=True, stable=True)
    groups = []
    while len(pending):
        ious = torchvision.ops.box_iou(boxes[pending[:1]], boxes[pending])[0]
        is_member = ious >= iou_threshold
        is_member[0] = True  # an empty box has no IoU with itself
        groups.append(pending[is_member].tolist())
        pending = pending[~is_member]
    return groups


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Write kept boxes and decayed scores to ``dets``; return the indices."""
    corners = _apply_offset(boxes, offset).numpy().T
    low, high = corners[:2].copy(), corners[2:].copy()
    areas = np.maximum((high - low).prod(axis=0), np.finfo(low.dtype).tiny)
    decayed = upcast(scores.detach()).numpy().copy()
    pending = np.ones(len(decayed), dtype=bool)
    keep, kept_scores = [], []
    while pending.any():
        best = np.where(pending, decayed, -np.inf).argmax()
        keep.append(best)
        kept_scores.append(decayed[best])
        pending[best] = False
        top_left = np.maximum(low, low[:, best, None])
        sides = np.maximum(np.minimum(high, high[:, best, None]) - top_left, 0)
        overlap = sides[0] * sides[1]
        iou = overlap / (areas + areas[best] - overlap)
        if method == _GAUSSIAN:
            decayed *= np.exp(iou * iou / -sigma)
        else:
            decay = 1 - iou if method == _LINEAR else 0
            decayed *= np.where(iou >= iou_threshold, decay, 1)
        pending &= decayed >= min_score
    inds = torch.from_numpy(np.array(keep, dtype=np.int64))
    dets[: len(inds), :4] = boxes[inds]
    dets[: len(inds), 4] = torch.from_numpy(np.array(kept_scores))
    return inds
