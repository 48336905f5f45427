"""The report's galleries of false positives, misses and changed detections."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import cv2
import mmcv
import numpy as np
from mmdet.evaluation import bbox_overlaps

from ..annotations import Annotations, Detections, ImageRecord
from ..evaluation.class_metrics import select_detections
from ..evaluation.error_cases import ErrorCase, find_changes, find_errors
from .page import encode_data_uri

_MAX_CASES = 12  # in a gallery
_MAX_DETECTIONS, _MAX_OBJECTS = 4, 12  # in a picture
_THUMBNAIL_SIDE = 480


def _select_cases(
    cases: Sequence[ErrorCase], trained_classes: Collection[str]
) -> list[ErrorCase]:
    """Return the first of ``cases``, one an image and at most 3 a class.

    The limit spares ``trained_classes``, and is lifted to fill the gallery.
    """
    selected: dict[int, int] = {}
    counts = Counter[str]()
    for limit in (3, _MAX_CASES):
        for index, case in enumerate(cases):
            if len(selected) == _MAX_CASES:
                break
            if case.image not in selected and (
                case.name in trained_classes or counts[case.name] < limit
            ):
                selected[case.image] = index
                counts[case.name] += 1
    return [cases[index] for index in sorted(selected.values())]


def _describe_false_positive(case: ErrorCase) -> str:
    if case.object_name == case.name:
        return f'{case.score:.2f}, a duplicate'
    if case.object_name:
        return f'{case.score:.2f}, on an object labelled {case.object_name}'
    return f'{case.score:.2f}, matches no label'


def _describe_miss(case: ErrorCase) -> str:
    return f'scores only {case.score:.2f}' if case.score else 'not detected'


def _describe_change(case: ErrorCase) -> str:
    text = ' → '.join(
        f'{score:.2f}' if score else 'absent'
        for score in (case.previous_score, case.score)
    )
    if case.object_name:
        text += f', on an object labelled {case.object_name}'
    return text


def _encode_thumbnail(path: str) -> dict:
    """Return the image's upright size in pixels, and a small copy of it."""
    image = mmcv.imread(path)
    height, width = image.shape[:2]
    scale = min(_THUMBNAIL_SIDE / max(width, height), 1)
    size = [max(round(scale * side), 1) for side in (width, height)]
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    _, content = cv2.imencode('.jpg', image, [cv2.IMWRITE_JPEG_QUALITY, 75])
    uri = encode_data_uri(content.tobytes(), 'jpeg')
    return dict(width=width, height=height, uri=uri)


def _list_detections(
    detections: Detections,
    case: ErrorCase,
    classes: Sequence[str],
    score_thr: float,
) -> list[dict]:
    """Return the confident detections that overlap ``case`` most."""
    mask = (detections.images == case.image) & (detections.scores >= score_thr)
    _, labels, bboxes, scores = select_detections(detections, mask)
    ious = bbox_overlaps(bboxes, np.array([case.bbox]))[:, 0]
    names = [classes[label] for label in labels]
    matches = [
        i for i, x in enumerate(names) if x == case.name and ious[i] >= 0.5
    ]
    match = max(matches, key=lambda index: ious[index], default=None)
    order = sorted(
        np.flatnonzero(ious > 0.1), key=lambda i: (i != match, -ious[i])
    )
    return [
        dict(
            name=names[index],
            bbox=bboxes[index].tolist(),
            score=float(scores[index]),
            is_case=index == match,
        )
        for index in order[:_MAX_DETECTIONS]
    ]


def _list_objects(image: ImageRecord, case: ErrorCase) -> list:
    """Return the labelled boxes that overlap ``case`` most."""
    bboxes = np.reshape([box.bbox for box in image.boxes], (-1, 4))
    ious = bbox_overlaps(bboxes, np.array([case.bbox]))[:, 0]
    return bboxes[np.argsort(-ious)[:_MAX_OBJECTS]].tolist()


def build_galleries(
    annotations: Annotations,
    stages: Mapping[str, Detections],
    classes: Sequence[str],
    scored_classes: Collection[str],
    trained_classes: Collection[str],
    old_count: int,
    score_thr: float,
) -> dict:
    """Return the template's ``galleries``, and the ``thumbnails`` in them.

    Args:
        annotations: The ground truth.
        stages: The detections of one model, or of two, by the model's name.
        classes: The class names in label order.
        scored_classes: Those whose objects are labelled.
        trained_classes: Those whose errors come first.
        old_count: The number of classes of the first of two models.
        score_thr: The score from which a detection counts.
    """
    *previous, final = stages.values()
    false_positives, misses = find_errors(
        annotations, final, classes, scored_classes, score_thr
    )
    false_positives.sort(
        key=lambda x: (x.name not in trained_classes, -x.score)
    )
    # Of objects with equal scores, the largest is the worst miss.
    misses.sort(
        key=lambda x: (
            x.name not in trained_classes,
            x.score,
            (x.bbox[0] - x.bbox[2]) * (x.bbox[3] - x.bbox[1]),
        )
    )
    groups = dict(
        false_positives=(false_positives, _describe_false_positive),
        misses=(misses, _describe_miss),
    )
    if previous:
        changes = find_changes(
            annotations, previous[0], final, classes[:old_count], score_thr
        )
        # Removing another label from a trained class's object is no loss.
        changes.sort(
            key=lambda x: (
                x.object_name in trained_classes and x.object_name != x.name,
                -abs(x.score - (x.previous_score or 0)),
            )
        )
        groups['changes'] = changes, _describe_change
    galleries, thumbnails = {}, {}
    for key, (cases, describe) in groups.items():
        cards = []
        for case in _select_cases(cases, trained_classes):
            image = annotations.images[case.image]
            if case.image not in thumbnails:
                thumbnails[case.image] = _encode_thumbnail(image.path)
            cards.append(
                dict(
                    case=case,
                    caption=describe(case),
                    file_name=Path(image.path).name,
                    objects=_list_objects(image, case),
                    stages={
                        name: _list_detections(x, case, classes, score_thr)
                        for name, x in stages.items()
                    },
                )
            )
        galleries[key] = dict(total=len(cases), cards=cards)
    return dict(galleries=galleries, thumbnails=thumbnails)
