"""Comparison of a model before and after classes were added."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np
from mmdet.evaluation import bbox_overlaps

from ..annotations import Annotations, Box, Detections
from .class_metrics import (
    Metrics,
    average_metrics,
    compute_class_false_positives,
    compute_class_metrics,
    compute_false_positives,
    select_detections,
)

_IOU_THR = 0.5


def _remove_misclassified(
    annotations: Annotations,
    detections: Detections,
    old_classes: Sequence[str],
    trained_classes: Sequence[str],
    score_thr: float,
) -> tuple[Detections, Metrics]:
    """Remove the detections that give a new object an old label.

    A new object is one of ``trained_classes``, and an old label any other. A
    detection that also matches an object of its own class stays.

    Returns:
        The other detections, and the number of new ``objects`` that have such
        a label at ``score_thr``, in total and for each of the old ``classes``.
    """
    keep = np.ones(len(detections.labels), bool)
    old_names = np.array(list(old_classes), object)
    trained_names = set(trained_classes)
    num_objects, counts = 0, Counter[str]()
    labels = [i for i, x in enumerate(old_classes) if x not in trained_names]
    (indices,) = np.nonzero(np.isin(detections.labels, labels))
    indices = indices[np.argsort(detections.images[indices], kind='stable')]
    image_range = np.arange(1, len(annotations.images))
    splits = np.searchsorted(detections.images[indices], image_range)
    for image, rows in zip(annotations.images, np.split(indices, splits)):
        names = np.array([box.name for box in image.boxes], object)
        is_new = np.array([name in trained_names for name in names], bool)
        if not (is_new.any() and len(rows)):
            continue
        gt_bboxes = np.array([box.bbox for box in image.boxes])
        matches = bbox_overlaps(detections.bboxes[rows], gt_bboxes) >= _IOU_THR
        predicted = old_names[detections.labels[rows]]
        is_correct = (matches & (predicted[:, None] == names)).any(axis=1)
        matches &= is_new & ~is_correct[:, None]
        keep[rows] = ~matches.any(axis=1)
        matches &= detections.scores[rows, None] >= score_thr
        matches &= [not box.ignore for box in image.boxes]
        num_objects += int(matches.any(axis=0).sum())
        for column in matches.T:
            counts.update(sorted(set(predicted[column])))
    summary = dict(objects=num_objects, classes=dict(counts.most_common()))
    return select_detections(detections, keep), summary


def compute_retention(
    annotations: Annotations,
    before: Detections,
    after: Detections,
    old_classes: Sequence[str],
    new_classes: Sequence[str],
    score_thr: float,
    improved_classes: Sequence[str] = (),
) -> Metrics:
    """Compare two models' detections on the same images, in percent.

    Old labels on new objects are counted separately and left out of the old
    classes' metrics, so that removing one is a correction and not a loss.

    Args:
        annotations: The ground truth.
        before: The detections of the model with ``old_classes``.
        after: Those of the model with ``new_classes`` too.
        old_classes: The names of the first labels.
        new_classes: The names of the labels that follow them.
        score_thr: The score at which everything but AP is measured.
        improved_classes: Those of ``old_classes`` that were trained again.
            They are measured apart from the others.

    Returns:
        The measured keys of ``add``'s summary, which docs/api.md
        describes.
    """
    classes = [*old_classes, *new_classes]
    trained_classes = [*improved_classes, *new_classes]
    (before, errors_before), (after, errors_after) = (
        _remove_misclassified(
            annotations, detections, old_classes, trained_classes, score_thr
        )
        for detections in (before, after)
    )
    metrics_before, metrics_after = (
        compute_class_metrics(annotations, detections, classes, score_thr)
        for detections in (before, after)
    )

    images = [image._replace(boxes=[]) for image in annotations.images]
    confident = select_detections(before, before.scores >= score_thr)
    for index, label, bbox in zip(*(x.tolist() for x in confident[:3])):
        images[index].boxes.append(Box(old_classes[label], tuple(bbox)))
    pseudo_labels = dataclasses.replace(annotations, images=images)
    agreement = compute_class_metrics(pseudo_labels, after, classes, score_thr)
    retained = [name for name in old_classes if name not in improved_classes]
    unlabelled = [name for name in retained if name not in metrics_after]

    is_new = (after.scores >= score_thr) & (after.labels >= len(old_classes))
    false_positives = compute_false_positives(
        annotations, after.images[is_new], new_classes
    )
    return dict(
        new=average_metrics(metrics_after, new_classes),
        old_before=average_metrics(metrics_before, retained),
        old_after=average_metrics(metrics_after, retained),
        improved_before=average_metrics(metrics_before, improved_classes),
        improved_after=average_metrics(metrics_after, improved_classes),
        agreement=average_metrics(agreement, unlabelled),
        unmeasured_classes=[x for x in unlabelled if x not in agreement],
        false_positives=false_positives if new_classes else None,
        class_false_positives=compute_class_false_positives(
            annotations, after, classes, new_classes, score_thr
        ),
        improved_false_positives={
            stage: compute_class_false_positives(
                annotations, detections, classes, improved_classes, score_thr
            )
            for stage, detections in (('before', before), ('after', after))
        },
        wrong_labels=dict(before=errors_before, after=errors_after),
    )
