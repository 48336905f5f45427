"""``convert``, ``split`` and ``score``, which need no model."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import register_all
from ..annotations import (
    Annotations,
    check_classes,
    clip_to_images,
    find_val_source,
    read_annotations,
    read_detections,
    select_step,
)
from ..annotations.class_checks import check_renames
from ..annotations.preparation import build_coco, load_checked_images
from ..structures.results import summarize_ap
from ..structures.scenario import Scenario, Steps
from ..utils.errors import InputError, warn_input
from ..utils.storage import write_bytes_atomically

Data = str | Path | Sequence[str | Path]


def _read_scenario(
    data: Data,
    steps: Steps,
    classes: Sequence[str] | None,
    protocol: str = 'disjoint',
    data_split: str = 'train',
) -> tuple[Annotations, Scenario]:
    annotations = read_annotations(data, split=data_split)
    has_names = isinstance(steps, list | tuple) and any(
        isinstance(step, list | tuple) for step in steps
    )
    if classes is None and not has_names:
        classes = annotations.classes
    return annotations, Scenario(steps, classes, protocol)


def convert(
    data: str | Path,
    output: str | Path,
    images: str | Path | None = None,
    rename: Mapping[str, str] | None = None,
) -> Path:
    """Write labels in COCO format, checked and repaired as ``add`` does.

    Args:
        data: A label file or directory, in any format of docs/labels.md.
        output: The ``.json`` file to write. Images under its directory get
            relative paths, and the others absolute ones.
        images: The image directory, if it cannot be inferred.
        rename: A mapping from class names in the labels to new names.

    Returns:
        The path of ``output``.
    """
    data, output = Path(data).expanduser(), Path(output).expanduser()
    if output.suffix.lower() != '.json' or output.is_dir():
        raise InputError(f'The output must be a .json file, got {output}.')
    image_dir = Path(images).expanduser() if images else None
    annotations = read_annotations(data, [image_dir], rename)
    if output.exists() and any(map(output.samefile, annotations.files)):
        raise InputError(f'{output} is an input. Choose another output file.')
    check_renames([annotations], rename)
    dataset = build_coco(load_checked_images(annotations), annotations.classes)
    prefix = os.path.join(os.path.abspath(output.parent), '')
    for image in dataset['images']:
        image['file_name'] = image['file_name'].removeprefix(prefix)
    if find_val_source(data):
        warn_input(
            f'{data}: only the train split is converted. For another, give '
            'its directory or its list of images.'
        )
    write_bytes_atomically(output, json.dumps(dataset).encode())
    return output


def split(
    data: Data,
    steps: Steps,
    protocol: str = 'disjoint',
    classes: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Count the images and boxes that each step would train on.

    Args:
        data: Label files or directories, as in docs/labels.md.
        steps: The classes per step, such as ``'15+5'``.
        protocol: The rule that selects the images of a step.
        classes: The class order; alphabetical by default.

    Returns:
        ``{'steps': [{'classes': [...], 'images': n, 'boxes': n}, ...]}``,
        counting the boxes that are usable and not difficult.
    """
    annotations, scenario = _read_scenario(data, steps, classes, protocol)
    check_classes(annotations, scenario.classes)
    rows = []
    for step, names in enumerate(scenario.steps):
        images = select_step(annotations, scenario, step)
        boxes = sum(
            x.boxed and not box.ignore for x in images for box in x.boxes
        )
        rows.append(dict(classes=list(names), images=len(images), boxes=boxes))
    return dict(steps=rows)


def score(
    data: Data,
    detections: str | Path,
    steps: Steps,
    metric: str | None = None,
    classes: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Score any tool's detections over all of a scenario's classes.

    Args:
        data: The ground truth, as for :func:`split`.
        detections: A directory of VOC ``comp4`` files, or a COCO results file.
        steps: The classes per step, such as ``'15+5'``.
        metric: ``'11points'``, ``'area'``, ``'coco'`` or ``'coco-uncapped'``.
            By default the first for VOC labels, and otherwise ``'coco'``,
            which is uncapped for dense data.
        classes: The class order; alphabetical by default.

    Returns:
        ``ap`` by class, ``map``, ``old``, ``new`` and ``f1``, in percent.
    """
    annotations, scenario = _read_scenario(
        data, steps, classes, data_split='val'
    )
    check_classes(annotations.require_boxes(), scenario.classes)
    predictions = read_detections(detections, annotations, scenario.classes)
    annotations.images = clip_to_images(annotations.images)
    register_all()
    from ..evaluation import compute_average_precision

    ap = compute_average_precision(
        annotations, predictions, scenario.classes, metric
    )
    return summarize_ap(ap, scenario)
