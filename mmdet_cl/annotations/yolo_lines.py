"""The lines of a YOLO label file: boxes, polygons and rotated boxes."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..utils.files import check_size, read_lines, wrap_read_errors
from .geometry import build_polygon_box
from .records import Box
from .yolo_config import YoloClasses

_MAX_TEXT_MIB = 64
_OVERSHOOT = 0.5  # of the image, as by the corner of a rotated box
_LABEL_LINE = re.compile(r'\d[\d.e+]*([\s,;]+[-+]?[\d.][\d.eE+-]*){4,}[,;]?')


def is_yolo_file(path: str) -> bool:
    """Return whether the first line of ``path`` is a YOLO label."""
    try:
        check_size(path, _MAX_TEXT_MIB)
        lines = (x for _, x in read_lines(Path(path)) if x[0] != '#')
        return bool(_LABEL_LINE.fullmatch(next(lines, '')))
    except (OSError, ValueError):
        return False


def read_boxes(
    path: str, classes: YoloClasses, size: Sequence[int]
) -> list[Box]:
    """Return the boxes of ``path``, in an image of ``size`` (w, h) pixels."""
    boxes = {}
    with wrap_read_errors(path, 'YOLO labels'):
        check_size(path, _MAX_TEXT_MIB)
        for number, line in read_lines(Path(path)):
            if line := line.partition('#')[0]:
                try:
                    values = _split_numbers(line)
                    # Ultralytics drops repeated lines too.
                    boxes[values] = _parse_box(values, classes, size)
                except ValueError as error:
                    raise ValueError(f'line {number}: {error}') from None
    return list(boxes.values())


def _split_numbers(line: str) -> tuple[float, ...]:
    has_decimal_commas = '.' not in line and re.search(r'\d[\s;]+\d', line)
    line = line.replace(',', '.' if has_decimal_commas else ' ')
    return tuple(map(float, line.replace(';', ' ').split()))


def _parse_box(
    numbers: Sequence[float], classes: YoloClasses, size: Sequence[int]
) -> Box:
    if len(numbers) < 5:
        raise ValueError(
            'expected "class x_center y_center width height", or a class and '
            'the points of a polygon'
        )
    index, *values = numbers
    if index not in classes.names:
        raise ValueError(
            f'{classes.path} has no class {index:g}; it has '
            f'{len(classes.names)} names, counted from 0'
        )
    if classes.has_keypoints:
        values = values[:4]
    elif len(values) % 2 and not 0 <= (confidence := values.pop()) <= 1:
        raise ValueError(
            f'the last value, {confidence:g}, is not a confidence from 0 to 1'
        )
    for value in values:
        if not -_OVERSHOOT <= value <= 1 + _OVERSHOOT:
            raise ValueError(
                f'{value:g} is not a fraction of the image size, from 0 to 1'
            )
    name = classes.names[int(index)]
    points = np.reshape(values, (-1, 2)) * size
    if len(points) > 2:
        return build_polygon_box(name, points)
    (x, y), (width, height) = points.tolist()
    bbox = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Box(name, bbox)
