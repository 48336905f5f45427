"""COCO's AP of one class, on arrays.

pycocotools and its ports hold a dict for each detection, which takes gigabytes
for a large results file. The tests compare the two.
"""

from collections.abc import Mapping

import numpy as np
from pycocotools import mask as mask_utils

_IOU_THRS = np.linspace(0.5, 0.95, 10)
_RECALL_THRS = np.linspace(0, 1, 101)
_MAX_PAIRS = 2**22  # in one IoU matrix


def compute_overlaps(
    bboxes: np.ndarray, gt_bboxes: np.ndarray, is_crowd: np.ndarray
) -> np.ndarray:
    """Return the (N, M) IoUs of (x1, y1, x2, y2) boxes, with N, M > 0.

    Where ``is_crowd``, (M,), the intersection is over the detection's area.
    """
    dets, gts = (
        np.hstack([x[:, :2], x[:, 2:4] - x[:, :2]]).astype(float)
        for x in (bboxes, gt_bboxes)
    )
    return mask_utils.iou(dets, gts, is_crowd.astype(np.uint8))


def compute_coco_ap(
    gts: Mapping[int, tuple[list, list]],
    dets: np.ndarray,
    images: np.ndarray,
    image_ranks: np.ndarray,
    max_dets: int | None,
    has_crowds: bool,
) -> float | None:
    """Return the mean AP over IoU 0.5 to 0.95, or None without ground truth.

    Args:
        gts: By image index, the regular boxes and the ignored ones.
        dets: (N, 5) as (x1, y1, x2, y2, score).
        images: (N,) image indices.
        image_ranks: The rank of each image, which breaks ties in score.
        max_dets: How many of an image's detections count. None keeps all.
        has_crowds: Whether ignored boxes are crowds, or difficult objects.
    """
    if not (num_gts := sum(len(boxes) for boxes, _ in gts.values())):
        return None
    order = np.lexsort((-dets[:, 4], images))
    if max_dets:
        ranks = np.arange(len(order)) - images[order].searchsorted(
            images[order]
        )
        order = order[ranks < max_dets]
    dets, images = dets[order], images[order]
    rows, columns, ious, is_ignored = _find_pairs(
        gts, dets, images, has_crowds
    )
    order = np.lexsort((image_ranks[images], -dets[:, 4]))
    values = []
    for threshold in _IOU_THRS:
        keep = ious >= threshold
        rows, columns, ious = rows[keep], columns[keep], ious[keep]
        matches = np.full(len(dets), -1)
        matched, previous = set(), -1
        for row, column in zip(rows.tolist(), columns.tolist()):
            if row != previous and column not in matched:
                matches[row], previous = column, row
                if not (has_crowds and is_ignored[column]):
                    matched.add(column)
        matches = matches[order]
        is_true = matches[~is_ignored[matches]] >= 0
        true_counts = is_true.cumsum()
        precision = true_counts / np.arange(1, len(is_true) + 1)
        envelope = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
        indices = (true_counts / num_gts).searchsorted(_RECALL_THRS)
        values.append(envelope[indices].mean())
    return float(np.mean(values))


def _find_pairs(
    gts: Mapping[int, tuple[list, list]],
    dets: np.ndarray,
    images: np.ndarray,
    has_crowds: bool,
) -> tuple[np.ndarray, ...]:
    """Return the pairs that overlap by 0.5, in the order of COCO's preference.

    Returns:
        The detection index, ground truth index and IoU of each pair, and
        whether each ground truth is ignored, with False at index -1.
    """
    pairs = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    ignored_flags: list[bool] = []
    indices = np.array(list(gts))
    spans = images.searchsorted(indices), images.searchsorted(indices + 1)
    for (regular, ignored), start, stop in zip(gts.values(), *spans):
        flags = [False] * len(regular) + [True] * len(ignored)
        gt_bboxes = np.array(regular + ignored)
        is_crowd = np.array(flags) & has_crowds
        chunk_size = max(_MAX_PAIRS // len(flags), 1)
        for first in range(start, stop, chunk_size):
            chunk = dets[first : min(first + chunk_size, stop)]
            ious = compute_overlaps(chunk, gt_bboxes, is_crowd)
            i, j = np.nonzero(ious >= _IOU_THRS[0])
            pairs.append((i + first, j + len(ignored_flags), ious[i, j]))
        ignored_flags += flags
    rows, columns, ious = map(np.concatenate, zip(*pairs))
    is_ignored = np.array([*ignored_flags, False])
    order = np.lexsort((-columns, -ious, is_ignored[columns], rows))
    return rows[order], columns[order], ious[order], is_ignored
