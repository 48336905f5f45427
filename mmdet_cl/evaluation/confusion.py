"""The confusion matrix of a detector."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from mmdet.evaluation.functional import bbox_overlaps

from ..annotations import Annotations, Detections
from ..structures.results import DISPLAY_SCORE_THR


def compute_confusion(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    score_thr: float = DISPLAY_SCORE_THR,
) -> dict[str, dict[str, int]]:
    """Count the predicted class names for each ground-truth class.

    An object's prediction is the top-scoring detection with a score of at
    least ``score_thr`` and an IoU of at least 0.5, or else ``''``.
    Other arguments are as for :func:`compute_average_precision`.
    """
    counts: dict[str, Counter] = {name: Counter() for name in classes}
    order = np.lexsort((-detections.scores, detections.images))
    order = order[detections.scores[order] >= score_thr]
    image_range = np.arange(1, len(annotations.images))
    splits = np.searchsorted(detections.images[order], image_range)
    for image, rows in zip(annotations.images, np.split(order, splits)):
        boxes = [b for b in image.boxes if not b.ignore and b.name in counts]
        gt_bboxes = np.reshape([box.bbox for box in boxes], (-1, 4))
        matches = bbox_overlaps(gt_bboxes, detections.bboxes[rows]) >= 0.5
        for box, mask in zip(boxes, matches):
            labels = detections.labels[rows[mask]]
            counts[box.name][classes[labels[0]] if len(labels) else ''] += 1
    return {name: dict(row) for name, row in counts.items()}
