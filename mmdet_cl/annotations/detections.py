"""Readers for VOC and COCO detection results."""

import math
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..utils.errors import InputError, format_names, warn_input
from ..utils.files import (
    read_json,
    read_lines,
    wrap_parse_errors,
    wrap_read_errors,
)
from .coco import look_up_id, parse_bbox
from .reader import pause_gc
from .records import Annotations


class Detections(NamedTuple):
    """N detections over a dataset.

    Attributes:
        images: (N,) indices into ``Annotations.images``.
        labels: (N,) indices into the list of classes being scored.
        bboxes: (N, 4) as (x1, y1, x2, y2), in pixels from 0.
        scores: (N,).
    """

    images: np.ndarray
    labels: np.ndarray
    bboxes: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_images(cls, rows: Sequence[Sequence[np.ndarray]]) -> 'Detections':
        """Concatenate ``rows`` of per-image (labels, bboxes, scores)."""
        columns = list(zip(*rows))
        images = np.repeat(np.arange(len(rows)), list(map(len, columns[0])))
        return cls(images, *map(np.concatenate, columns))


@pause_gc()
def read_detections(
    path: str | Path, annotations: Annotations, classes: Sequence[str]
) -> Detections:
    """Read a directory of VOC ``comp4`` files, or a COCO results file.

    Args:
        path: The directory or file.
        annotations: The ground truth, which defines image and category ids.
        classes: The class names in label order. Other classes are skipped.
    """
    path = Path(path)
    read = _read_comp4 if path.is_dir() else _read_coco_results
    rows = np.asarray(read(path, annotations, classes)).reshape(-1, 7)
    images, labels = rows[:, 0].astype(int), rows[:, 1].astype(int)
    return Detections(images, labels, rows[:, 2:6], rows[:, 6])


def _make_row(
    image: int, label: int, bbox: Sequence[float], score: float
) -> tuple:
    if not math.isfinite(sum(bbox) + score):
        raise ValueError('a box or score is not finite')
    return (image, label, *bbox, score)


def _read_coco_results(
    path: Path, annotations: Annotations, classes: Sequence[str]
) -> array:
    index, categories = annotations.index_images(), annotations.categories
    labels = {name: label for label, name in enumerate(classes)}
    rows, consumed = array('d'), object()
    if annotations.format == 'yolo' and categories:
        categories = _number_yolo_classes(path, categories)

    def append_row(entry: dict) -> None:
        image = look_up_id(index, entry['image_id'], 'image_id')
        try:
            name = look_up_id(categories, entry['category_id'], 'category_id')
        except ValueError as error:
            known = [f'{id_}: {x}' for id_, x in categories.items()]
            raise ValueError(
                f'{error} for objects. Number the detections as in '
                f'{annotations.source}: {format_names(known)}'
            ) from None
        if name in labels:
            bbox, score = parse_bbox(entry['bbox']), float(entry['score'])
            rows.extend(_make_row(image, labels[name], bbox, score))

    def consume_object(entry: dict) -> Any:
        """Keep 56 bytes of each detection, instead of its dict."""
        if 'image_id' not in entry or 'score' not in entry:
            return entry
        append_row(entry)
        return consumed

    with wrap_parse_errors(path, 'COCO results'):
        if not categories:
            raise ValueError(
                'their category ids need the labels to be one COCO file or '
                f'YOLO dataset, not {annotations.source}. `mmdet-cl convert` '
                'writes one'
            )
        entries = read_json(path, consume_object)
        if not isinstance(entries, list):
            raise ValueError('expected a list of detections')
        for entry in entries:
            if entry is not consumed:
                append_row(entry)  # raises for the missing field
    return rows


def _number_yolo_classes(path: Path, names: dict[str, str]) -> dict[str, str]:
    """Return ``names`` by the category ids of the results file ``path``.

    Ultralytics counts them from 0 or from 1, depending on its version.
    """
    ids: set[str] = set()
    with wrap_parse_errors(path, 'COCO results'):
        read_json(path, lambda x: ids.add(str(x.get('category_id'))))
        ids = {x.removesuffix('.0') for x in ids - {'None'}}
        from_one = {str(int(index) + 1): x for index, x in names.items()}
        if ids and ids <= names.keys() & from_one.keys():
            raise ValueError(
                f'no category_id is 0 or {len(names)}, so they could count '
                'from 0 or from 1. Use labels in COCO format'
            )
    return from_one if ids <= from_one.keys() else names


def _read_comp4(
    directory: Path, annotations: Annotations, classes: Sequence[str]
) -> array:
    index = annotations.index_images()
    files = _match_class_files(directory, {*annotations.classes, *classes})
    if missing := [name for name in classes if name not in files]:
        warn_input(
            f'{directory} has no file for {format_names(missing)}; scored '
            'as never detected.'
        )
    rows = array('d')
    for label, name in enumerate(classes):
        if name in files:
            with wrap_read_errors(files[name], 'VOC detections'):
                for number, line in read_lines(files[name]):
                    try:
                        rows.extend(_parse_line(line, label, index))
                    except ValueError as error:
                        raise ValueError(f'line {number}: {error}') from None
    return rows


def _parse_line(line: str, label: int, index: dict[str, int]) -> tuple:
    fields = line.rsplit(maxsplit=5)
    if len(fields) != 6:
        raise ValueError('expected "image score xmin ymin xmax ymax"')
    if fields[0] not in index:
        raise ValueError(f'the labels have no image {fields[0]!r}')
    bbox = [float(x) - 1 for x in fields[2:]]  # VOC counts pixels from 1
    return _make_row(index[fields[0]], label, bbox, float(fields[1]))


def _match_class_files(directory: Path, classes: set[str]) -> dict[str, Path]:
    """Match ``comp4_det_test_<class>.txt`` or ``<class>.txt`` to classes."""
    files: dict[str, Path] = {}
    for file in sorted(directory.glob('[!.]*.txt')):
        # The longest match distinguishes 'hot_dog' from 'dog'.
        matches = [n for n in classes if f'_{file.stem}'.endswith(f'_{n}')]
        if matches:
            name = max(matches, key=len)
            if files.setdefault(name, file) is not file:
                raise InputError(
                    f'{files[name]} and {file} both hold '
                    f'detections of {name!r}.'
                )
        elif file.name.startswith('comp'):
            raise InputError(
                f'{file} is named for none of the classes '
                f'{format_names(sorted(classes), 25)}.'
            )
    if not files:
        raise InputError(
            f'{directory} has no files of detections, named like '
            'comp4_det_test_<class>.txt.'
        )
    return files
