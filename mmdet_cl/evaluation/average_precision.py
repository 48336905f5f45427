"""AP per class, with VOC or COCO matching."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from mmdet.evaluation.functional import mean_ap

from ..annotations import Annotations, Detections
from ..utils.errors import InputError, suggest_name
from .coco_matching import compute_coco_ap, compute_overlaps

METRICS = ('11points', 'area', 'coco', 'coco-uncapped')
_COCO_MAX_DETS = 100  # of one class in one image
_IOU_THR = 0.5


def check_metric(metric: str | None) -> str | None:
    """Return ``metric`` if it is one of :data:`METRICS`, or None."""
    if metric is not None and metric not in METRICS:
        raise InputError(
            f'Unknown metric {metric!r}. {suggest_name(str(metric), METRICS)}'
        )
    return metric


def get_default_metric(annotations: Annotations) -> str:
    """Return the format's conventional metric, uncapped for dense data."""
    if annotations.format == 'voc':
        return '11points'
    # False positives count towards the cap too, so half of it is the limit.
    limit = _COCO_MAX_DETS // 2
    is_dense = any(
        max(Counter(box.name for box in image.boxes).values()) > limit
        for image in annotations.images
        if len(image.boxes) > limit
    )
    return 'coco-uncapped' if is_dense else 'coco'


def compute_average_precision(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    metric: str | None = None,
) -> dict[str, float | None]:
    """Return each class's AP in percent, or None if it has no objects.

    Args:
        annotations: The ground truth.
        detections: The predictions on its images.
        classes: The class names in label order.
        metric: ``'11points'`` (VOC2007) or ``'area'`` (later VOC) at IoU 0.5,
            or the mean over IoU 0.5 to 0.95: ``'coco'`` counts 100 detections
            of a class in an image, and ``'coco-uncapped'`` all of them.
    """
    metric = check_metric(metric) or get_default_metric(annotations)
    if not annotations.images:
        raise InputError(f'{annotations.source} has no images to score.')
    if metric.startswith('coco'):
        max_dets = _COCO_MAX_DETS if metric == 'coco' else None
        values = _compute_coco_aps(annotations, detections, classes, max_dets)
    else:
        curves = compute_voc_curves(annotations, detections, classes, metric)
        values = [x['ap'] if x['num_gts'] else None for x in curves]
    return {
        name: None if value is None else 100 * float(value)
        for name, value in zip(classes, values)
    }


def compute_voc_curves(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    mode: str,
) -> list[dict]:
    """Return each class's ``ap``, ``num_gts``, ``precision`` and ``recall``.

    Arguments are as for :func:`compute_average_precision`. The curves are in
    order of descending score, and equal those of ``eval_map``, which is
    slower: it sends every (image, class) pair to a process pool. Outside
    VOC, a false positive that is half inside a crowd is ignored, as in COCO.
    """
    is_voc = annotations.format == 'voc'
    return [
        _compute_voc_curve(gts, dets, images, mode, is_voc)
        for gts, dets, images in _split_by_class(
            annotations, detections, classes
        )
    ]


def _split_by_class(
    annotations: Annotations, detections: Detections, classes: Sequence[str]
) -> Iterator[tuple[dict, np.ndarray, np.ndarray]]:
    """Yield each class's ground truth, detections and their images.

    The first has the regular and the ignored boxes by image index. The second
    is (N, 5) as (x1, y1, x2, y2, score), in the order of the images.
    """
    gts: dict[str, dict] = {name: {} for name in classes}
    for i, image in enumerate(annotations.images):
        for name, bbox, ignore, *_ in image.boxes:
            if name in gts:
                gts[name].setdefault(i, ([], []))[ignore].append(bbox)

    order = np.lexsort((detections.images, detections.labels))
    ends = np.searchsorted(detections.labels[order], range(1, len(classes)))
    for class_gts, rows in zip(gts.values(), np.split(order, ends)):
        columns = [detections.bboxes[rows], detections.scores[rows]]
        yield class_gts, np.column_stack(columns), detections.images[rows]


def _compute_voc_curve(
    gts: dict, dets: np.ndarray, images: np.ndarray, mode: str, is_voc: bool
) -> dict:
    tp = np.zeros(len(dets), np.float32)
    fp = np.ones_like(tp)
    for image, boxes in gts.items():
        span = slice(*np.searchsorted(images, (image, image + 1)))
        gt_bboxes, gt_ignored = (np.reshape(x, (-1, 4)) for x in boxes)
        (tp[span],), (fp[span],) = mean_ap.tpfp_default(
            dets[span],
            gt_bboxes,
            gt_ignored if is_voc else gt_ignored[:0],
            # VOC counts a box's last row and column as inside; COCO does not.
            use_legacy_coordinate=is_voc,
        )
        if not is_voc and len(gt_ignored) and len(dets[span]):
            is_crowd = np.ones(len(gt_ignored), bool)
            overlaps = compute_overlaps(dets[span], gt_ignored, is_crowd)
            fp[span] *= overlaps.max(axis=1) < _IOU_THR
    order = np.argsort(-dets[:, 4])
    tp, fp = tp[order].cumsum(), fp[order].cumsum()
    num_gts = sum(len(boxes) for boxes, _ in gts.values())
    recall = tp.astype(float) / max(num_gts, 1)
    precision = tp / np.maximum(tp + fp, 1)
    ap = mean_ap.average_precision(recall, precision, mode)
    return dict(ap=ap, num_gts=num_gts, recall=recall, precision=precision)


def _compute_coco_aps(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    max_dets: int | None,
) -> list[float | None]:
    # COCO breaks ties between scores in the order of image ids.
    ids = [image.id for image in annotations.images]
    if len(set(ids)) < len(ids) or not all(type(id_) is int for id_ in ids):
        ids = list(range(len(ids)))
    ranks = np.argsort(np.argsort(ids))
    has_crowds = annotations.format != 'voc'
    return [
        compute_coco_ap(gts, dets, images, ranks, max_dets, has_crowds)
        for gts, dets, images in _split_by_class(
            annotations, detections, classes
        )
    ]
