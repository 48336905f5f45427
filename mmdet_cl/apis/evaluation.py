"""``evaluate``: a report on a trained model, for any labelled images."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mmengine.config import Config

from ..annotations import (
    Annotations,
    Detections,
    preparation,
    read_annotations,
)
from ..annotations.class_checks import check_renames
from ..annotations.reader import PathLike
from ..config.composite import get_added_labels, get_class_tree
from ..engine.inference import detect_objects, load_detector
from ..evaluation import compute_average_precision, propagate_labels
from ..evaluation.class_metrics import (
    average_metrics,
    compute_class_false_positives,
    compute_class_metrics,
)
from ..evaluation.thresholds import compute_threshold_curves
from ..models import build_adapter
from ..reporting.inspection import REPORT_FILE, render_evaluation
from ..utils.config_dicts import iterate_dicts
from ..utils.errors import InputError, check_fraction, format_names
from ..utils.storage import lock_directory, write_bytes_atomically
from .fingerprints import hash_value

EVALUATION_FORMAT = 1
METRICS_FILE = 'metrics.json'
_METRICS_PREFIX = b'{\n "command": "evaluate",'


def _check_out_dir(out_dir: Path, data: PathLike) -> None:
    """Raise if writing to ``out_dir`` would replace a file or change data."""
    if out_dir.is_file():
        raise InputError(f'{out_dir} is a file. Give a directory.')
    if out_dir.resolve() == Path(data).resolve():
        raise InputError(
            f'{out_dir} is an input. Choose another directory with --work-dir.'
        )
    metrics = out_dir / METRICS_FILE
    if metrics.is_file() and metrics.read_bytes().startswith(_METRICS_PREFIX):
        return
    for path in filter(Path.exists, (metrics, out_dir / REPORT_FILE)):
        raise InputError(
            f'{path} was not written by `evaluate`, and would be replaced. '
            'Choose another directory with --work-dir.'
        )


def _read_labels(
    data: PathLike, images: PathLike | None, rename: Mapping[str, str] | None
) -> Annotations:
    annotations = read_annotations(
        data, [images], rename, 'val'
    ).require_boxes()
    check_renames([annotations], rename)
    records = preparation.load_checked_images(annotations)
    return dataclasses.replace(annotations, images=records)


def _compute_metrics(
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    score_thr: float,
) -> dict[str, Any]:
    """Return the metrics of those of ``classes`` that have objects."""
    metrics = compute_class_metrics(
        annotations, detections, classes, score_thr
    )
    ap = compute_average_precision(
        annotations, detections, classes, 'coco-uncapped'
    )
    for name, class_metrics in metrics.items():
        class_metrics['coco_ap'] = ap[name]
    mean = average_metrics(metrics, metrics) or {}
    mean['coco_ap'] = fmean(x['coco_ap'] for x in metrics.values())
    return dict(
        classes=mean.pop('classes'),
        mean=mean,
        class_false_positives=compute_class_false_positives(
            annotations, detections, classes, metrics, score_thr
        ),
        unlabelled_classes=[x for x in classes if x not in metrics],
    )


def evaluate(
    config: PathLike | Config,
    checkpoint: PathLike,
    data: PathLike,
    *,
    images: PathLike | None = None,
    rename: Mapping[str, str] | None = None,
    out_dir: PathLike | None = None,
    score_thr: float = 0.3,
    old_classes: Sequence[str] | None = None,
    cfg_options: Mapping | None = None,
) -> dict[str, Any]:
    """Test a model, and write ``report.html`` and ``metrics.json``.

    Classes are matched by name. One that has no box in ``data`` is not scored.

    Args:
        config: The config that the model was trained with.
        checkpoint: The model's weights.
        data: The labels, in any supported format.
        images: Their image directory, if it is not found.
        rename: A mapping from class names in ``data`` to the model's.
        out_dir: By default a directory in ``work_dirs``, named by the inputs.
        score_thr: The score at which everything but AP is measured.
        old_classes: The names of the model's outputs, overriding stored ones.
        cfg_options: Changes to the config, as for ``--cfg-options``.

    Returns:
        The content of ``metrics.json``.
    """
    check_fraction(score_thr, 'score_thr')
    name = hash_value(list(map(os.path.abspath, (checkpoint, data))))
    out_dir = Path(out_dir or f'work_dirs/evaluate-{name[:6]}').absolute()
    _check_out_dir(out_dir, data)
    annotations = _read_labels(data, images, rename)
    detector = load_detector(config, checkpoint, cfg_options, old_classes)
    classes, model_cfg = detector.classes, detector.cfg.model
    preparation.check_spelling(annotations, classes)
    if tree := get_class_tree(model_cfg):
        build_adapter(detector.model).enable_all_class_scores()
    annotations = propagate_labels(annotations, tree, classes)
    labelled = {
        box.name
        for image in annotations.images
        for box in image.boxes
        if not box.ignore
    }
    if labelled.isdisjoint(classes):
        raise InputError(
            f'{data} labels no class of the model. It labels '
            f'{format_names(sorted(labelled)) or "no objects"}, and the model '
            f'knows {format_names(classes)}. Match names with --rename.'
        )
    with lock_directory(out_dir):
        paths = [image.path for image in annotations.images]
        detections = detect_objects(detector, paths, 'evaluate')
        curves = compute_threshold_curves(annotations, detections, classes)
        result = dict(
            command='evaluate',
            format=EVALUATION_FORMAT,
            config=detector.cfg.filename,
            checkpoint=str(checkpoint),
            data=str(data),
            report=str(out_dir / REPORT_FILE),
            metrics=str(out_dir / METRICS_FILE),
            images=len(paths),
            score_thr=score_thr,
            has_masks=any(
                'mask_head' in x or 'loss_mask' in x
                for x in iterate_dicts(model_cfg)
            ),
            new_classes=[classes[x] for x in get_added_labels(model_cfg)],
            unknown_classes=sorted(labelled.difference(classes)),
            **_compute_metrics(annotations, detections, classes, score_thr),
            thresholds={k: x.suggest_threshold() for k, x in curves.items()},
        )
        report = render_evaluation(
            result, annotations, detections, classes, curves
        )
        content = json.dumps(result, indent=1).encode()
        write_bytes_atomically(out_dir / METRICS_FILE, content)
        write_bytes_atomically(out_dir / REPORT_FILE, report)
    return result
