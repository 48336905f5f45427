"""The individual false positives, misses and changed detections."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from mmdet.evaluation import bbox_overlaps

from ..annotations import Annotations, Box, Detections, ImageRecord

_IOU_THR = 0.5
_MIN_SCORE_CHANGE = 0.05  # less is noise around the threshold


class ErrorCase(NamedTuple):
    """A detection or an object to inspect.

    Attributes:
        image: An index into ``Annotations.images``.
        name: Its class.
        bbox: (x1, y1, x2, y2) in pixels.
        score: Its score, or for an object that of its best match, or 0.
        previous_score: That in the previous model, for a changed detection.
        object_name: The class of the labelled object that it overlaps, if any.
    """

    image: int
    name: str
    bbox: tuple[float, ...]
    score: float
    previous_score: float | None = None
    object_name: str | None = None


def split_by_image(
    detections: Detections, image_count: int
) -> Iterator[Detections]:
    """Yield the detections of each image, in order of descending score."""
    order = np.lexsort((-detections.scores, detections.images))
    ends = np.searchsorted(detections.images[order], range(1, image_count))
    for rows in np.split(order, ends):
        yield Detections(*(column[rows] for column in detections))


def _compute_ious(
    bboxes: np.ndarray,
    boxes: Sequence[Box],
    legacy: bool = False,
    mode: str = 'iou',
) -> np.ndarray:
    gt_bboxes = np.reshape([box.bbox for box in boxes], (-1, 4))
    return bbox_overlaps(bboxes, gt_bboxes, mode, use_legacy_coordinate=legacy)


def _get_object_name(image: ImageRecord, ious: np.ndarray) -> str | None:
    if ious.max(initial=0) < _IOU_THR:
        return None
    return image.boxes[ious.argmax()].name


def find_errors(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    scored_classes: Collection[str],
    score_thr: float,
) -> tuple[list[ErrorCase], list[ErrorCase]]:
    """Return the false positives and the misses, matched as for AP50.

    Args:
        annotations: The ground truth.
        detections: The predictions on its images.
        classes: The class names in label order.
        scored_classes: Those whose objects are labelled. Others are skipped.
        score_thr: The score from which a detection counts.
    """
    names = np.array(list(classes), object)
    is_scored = np.array([name in scored_classes for name in classes])
    mask = is_scored[detections.labels]
    detections = Detections(*(column[mask] for column in detections))
    is_voc = annotations.format == 'voc'
    false_positives, misses = [], []
    for index, (image, (_, labels, bboxes, scores)) in enumerate(
        zip(
            annotations.images,
            split_by_image(detections, len(annotations.images)),
        )
    ):
        ious = _compute_ious(bboxes, image.boxes, is_voc)
        gt_names = np.array([box.name for box in image.boxes], object)
        is_same_class = names[labels][:, None] == gt_names
        is_crowd = np.array(
            [x.ignore and not is_voc for x in image.boxes], bool
        )
        class_ious = ious * (is_same_class & ~is_crowd)
        is_in_crowd = np.zeros(len(labels), bool)
        if is_crowd.any():
            iofs = _compute_ious(bboxes, image.boxes, mode='iof')
            matches = (iofs >= _IOU_THR) & is_same_class & is_crowd
            is_in_crowd = matches.any(axis=1)
        is_match = class_ious.max(axis=1, initial=0) >= _IOU_THR
        is_confident = scores >= score_thr
        first_rows: dict[int, int] = {}
        for row in np.flatnonzero(is_match | is_confident).tolist():
            if is_match[row]:
                column = int(class_ious[row].argmax())
                is_first = first_rows.setdefault(column, row) == row
                if is_first or image.boxes[column].ignore:
                    continue
            if is_confident[row] and not is_in_crowd[row]:
                false_positives.append(
                    ErrorCase(
                        index,
                        names[labels[row]],
                        tuple(bboxes[row].tolist()),
                        float(scores[row]),
                        object_name=_get_object_name(image, ious[row]),
                    )
                )
        for column, box in enumerate(image.boxes):
            match = first_rows.get(column)
            if box.ignore or box.name not in scored_classes:
                continue
            if match is None or not is_confident[match]:
                score = 0.0 if match is None else float(scores[match])
                misses.append(ErrorCase(index, box.name, box.bbox, score))
    return false_positives, misses


def _iterate_unmatched(
    source: Detections, target: Detections, score_thr: float
) -> Iterator[tuple[int, float]]:
    """Yield each confident row of ``source`` that is not so in ``target``.

    Each comes with the score of its best match in ``target``, or 0.
    """
    (rows,) = np.nonzero(source.scores >= score_thr)
    matches = bbox_overlaps(source.bboxes[rows], target.bboxes) >= _IOU_THR
    matches &= source.labels[rows, None] == target.labels
    scores = (matches * target.scores).max(axis=1, initial=0)
    is_changed = (scores < score_thr) | ~matches.any(axis=1)
    is_changed &= source.scores[rows] - scores >= _MIN_SCORE_CHANGE
    return zip(rows[is_changed].tolist(), scores[is_changed].tolist())


def find_changes(
    annotations: Annotations,
    before: Detections,
    after: Detections,
    old_classes: Sequence[str],
    score_thr: float,
) -> list[ErrorCase]:
    """Return the detections of ``old_classes`` that crossed ``score_thr``.

    Arguments are as for :func:`compute_retention`.
    """
    count, cases = len(annotations.images), []
    for index, (image, first, second) in enumerate(
        zip(
            annotations.images,
            split_by_image(before, count),
            split_by_image(after, count),
        )
    ):
        for source, target in ((first, second), (second, first)):
            for row, other in _iterate_unmatched(source, target, score_thr):
                if source.labels[row] >= len(old_classes):
                    continue
                score = float(source.scores[row])
                ious = _compute_ious(source.bboxes[[row]], image.boxes)
                cases.append(
                    ErrorCase(
                        index,
                        old_classes[source.labels[row]],
                        tuple(source.bboxes[row].tolist()),
                        other if source is first else score,
                        score if source is first else other,
                        _get_object_name(image, ious[0]),
                    )
                )
    return cases
