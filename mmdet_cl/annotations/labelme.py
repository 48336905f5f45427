"""labelme JSON, one file for each image."""

import base64
import io
import math
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..utils.files import read_json, wrap_parse_errors
from .geometry import (
    build_bitmap_box,
    build_ellipse_box,
    build_polygon_box,
    merge_groups,
)
from .image_paths import ImageLocator, get_stem, is_image, list_directory
from .records import (
    Annotations,
    Box,
    ImageRecord,
    parse_class_name,
    parse_dimension,
    parse_flag,
)

# X-AnyLabeling writes labelme's format too, with four-corner rectangles.
_RECTANGLES = 'rectangle', 'oriented_rectangle', 'rotation'
_SKIPPED_SHAPES = 'point', 'points', 'line', 'linestrip', 'cuboid'
_RESERVED_LABELS = '__ignore__', '_background_'


def is_labelme(data: Any) -> bool:
    """Return whether the parsed JSON ``data`` is a labelme file."""
    return isinstance(data, dict) and 'shapes' in data


def read_labelme(
    root: Path, files: Sequence[str], image_dir: Path | None = None
) -> Annotations:
    """Read the labelme files among the JSON ``files`` under ``root``."""

    @cache
    def create_locator(directory: Path) -> ImageLocator:
        if image_dir:
            subdir = image_dir / directory.relative_to(root)
            return ImageLocator([subdir, image_dir], recursive=True)
        sibling = directory.absolute().parent / 'images'
        return ImageLocator([directory, directory / 'images', sibling])

    @cache
    def list_images(directory: Path) -> dict[str, list[str]]:
        by_stem: dict[str, list[str]] = {}
        for path in create_locator(directory).directories:
            for file in filter(is_image, list_directory(path)):
                by_stem.setdefault(get_stem(file), []).append(file)
        return by_stem

    images, skipped, label_files = [], [], []
    for file in map(Path, files):
        with wrap_parse_errors(file, 'labelme labels'):
            if not is_labelme(data := read_json(file)):
                continue
            keys = 'imageWidth', 'imageHeight'
            size = [parse_dimension(data.get(x)) for x in keys]
            shapes = []
            for shape in data['shapes']:
                if box := _read_shape(shape, size):
                    shapes.append((shape.get('group_id'), box))
                elif shape['label'] not in _RESERVED_LABELS:
                    skipped.append(shape['shape_type'])
            boxes = merge_groups(shapes)
            # imagePath goes stale when files are renamed or copied.
            name = data.get('imagePath') or f'{file.stem}.jpg'
            matches = list_images(file.parent).get(file.stem, [])
            if len(matches) == 1 and not image_dir:
                path = matches[0]
            else:
                if matches and get_stem(name.replace('\\', '/')) != file.stem:
                    name = file.stem
                path = create_locator(file.parent).locate(name)
        id_ = file.relative_to(root).with_suffix('').as_posix()
        path = os.path.normpath(path) if os.path.isfile(path) else path
        images.append(ImageRecord(id_, path, size[0], size[1], boxes))
        label_files.append(str(file))
    labels = Annotations.from_images(str(root), 'labelme', images, label_files)
    labels.skipped_shapes = skipped
    return labels


def _read_shape(shape: dict, size: list[int]) -> Box | None:
    """Return the box of ``shape``, or None if it is not an object's area."""
    name = parse_class_name(shape['label'])
    if name in _RESERVED_LABELS:
        return None
    shape_type = shape.get('shape_type') or 'polygon'
    points = [(float(x), float(y)) for x, y in shape['points']]
    if shape_type == 'polygon':
        box = build_polygon_box(name, points)
    elif shape_type in _RECTANGLES:
        box = build_polygon_box(name, points)._replace(mask=None)
    elif shape_type == 'circle':
        radius = math.dist(points[0], points[-1])
        box = build_ellipse_box(name, points[0], (radius, radius))
    elif shape_type == 'mask':
        content = io.BytesIO(base64.b64decode(shape['mask']))
        bitmap = np.array(Image.open(content).convert('L'))
        origin = [int(min(values)) for values in zip(*points)]
        box = build_bitmap_box(name, bitmap, origin, size)
    elif shape_type in _SKIPPED_SHAPES:
        return None
    else:
        raise ValueError(
            f'a {name!r} has the unknown shape_type {shape_type!r}'
        )
    return box._replace(ignore=parse_flag(shape.get('difficult'), 'difficult'))
