"""Precision and recall against the score threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations, Detections
from .average_precision import compute_voc_curves

THRESHOLDS = np.arange(1, 100) / 100


class ThresholdCurve(NamedTuple):
    """A class's metrics at each of :data:`THRESHOLDS`, in percent.

    ``precision`` is NaN where nothing is detected.
    """

    precision: np.ndarray
    recall: np.ndarray

    def suggest_threshold(self) -> dict[str, float] | None:
        """Return the ``score_thr`` of the highest F1, and its metrics.

        Of equal thresholds it is the median, which has the widest margin.
        Returns None if no threshold gives a true positive.
        """
        precision, recall = np.nan_to_num(self.precision), self.recall
        f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
        if not f1.any():
            return None
        (maxima,) = np.nonzero(np.isclose(f1, f1.max(), rtol=1e-6))
        index = maxima[len(maxima) // 2]
        return dict(
            score_thr=float(THRESHOLDS[index]),
            precision=float(precision[index]),
            recall=float(recall[index]),
            f1=float(f1[index]),
        )


def compute_threshold_curves(
    annotations: Annotations, detections: Detections, classes: Sequence[str]
) -> dict[str, ThresholdCurve]:
    """Return the curve at IoU 0.5 of each class that has objects.

    Arguments are as for :func:`compute_average_precision`.
    """
    curves = compute_voc_curves(annotations, detections, classes, 'area')
    order = np.lexsort((detections.scores, detections.labels))
    ends = np.searchsorted(detections.labels[order], range(1, len(classes)))
    class_scores = np.split(detections.scores[order], ends)
    # In the scores' dtype, as `scores >= score_thr` compares them.
    thresholds = THRESHOLDS.astype(detections.scores.dtype)
    result = {}
    for name, curve, scores in zip(classes, curves, class_scores):
        if curve['num_gts']:
            counts = len(scores) - np.searchsorted(scores, thresholds)
            result[name] = ThresholdCurve(
                100 * np.concatenate([[np.nan], curve['precision']])[counts],
                100 * np.concatenate([[0], curve['recall']])[counts],
            )
    return result
