"""The metrics of one model at a score threshold, in percent."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ..annotations import Annotations, Detections
from .average_precision import compute_voc_curves

Metrics = dict[str, Any]


def select_detections(detections: Detections, mask: np.ndarray) -> Detections:
    """Return the rows of ``detections`` that the (N,) ``mask`` selects."""
    return Detections(*(column[mask] for column in detections))


def compute_class_metrics(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    score_thr: float,
) -> dict[str, Metrics]:
    """Return AP50, precision and recall of each class that has objects."""
    metrics = {}
    confident_labels = detections.labels[detections.scores >= score_thr]
    curves = compute_voc_curves(annotations, detections, classes, 'area')
    for label, (name, curve) in enumerate(zip(classes, curves)):
        if curve['num_gts']:
            # The curves are sorted by score.
            count = int((confident_labels == label).sum())
            precision, recall = (
                100 * float(curve[key][count - 1]) if count else None
                for key in ('precision', 'recall')
            )
            metrics[name] = dict(
                objects=int(curve['num_gts']),
                ap=100 * float(curve['ap']),
                precision=precision,
                recall=recall or 0.0,
            )
    return metrics


def average_metrics(
    metrics: dict[str, Metrics], names: Iterable[str]
) -> Metrics | None:
    """Return the means over those of ``names`` that have metrics."""
    selected = {name: metrics[name] for name in names if name in metrics}
    if not selected:
        return None
    means: Metrics = dict(objects=sum(x['objects'] for x in selected.values()))
    for key in ('ap', 'precision', 'recall'):
        values = [x[key] for x in selected.values() if x[key] is not None]
        means[key] = fmean(values) if values else None
    return dict(means, classes=selected)


def compute_false_positives(
    annotations: Annotations, image_indices: np.ndarray, names: Sequence[str]
) -> Metrics | None:
    """Count the images without ``names``, and those in ``image_indices``."""
    name_set = set(names)
    negatives = [
        index
        for index, image in enumerate(annotations.images)
        if not any(box.name in name_set for box in image.boxes)
    ]
    if not negatives:
        return None
    rate = 100 * float(np.isin(negatives, image_indices).mean())
    return dict(images=len(negatives), rate=rate)


def compute_class_false_positives(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    names: Iterable[str],
    score_thr: float,
) -> dict[str, Metrics | None]:
    """Return the false-positive rate of each of ``names``.

    Args:
        annotations: The ground truth.
        detections: The predictions on its images.
        classes: The class names in label order.
        names: The classes to measure.
        score_thr: The score from which a detection counts.

    Returns:
        The number of ``images`` without the class and the ``rate`` at which it
        is detected in them, or None if there is no such image.
    """
    labelled, detected = defaultdict(set), defaultdict(set)
    for index, image in enumerate(annotations.images):
        for box in image.boxes:
            labelled[box.name].add(index)
    confident = select_detections(detections, detections.scores >= score_thr)
    for index, label in zip(*(x.tolist() for x in confident[:2])):
        detected[classes[label]].add(index)
    rates: dict[str, Metrics | None] = dict.fromkeys(names)
    for name in rates:
        if count := len(annotations.images) - len(labelled[name]):
            rate = 100 * len(detected[name] - labelled[name]) / count
            rates[name] = dict(images=count, rate=rate)
    return rates
