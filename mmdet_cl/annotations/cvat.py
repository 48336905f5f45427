"""CVAT for images 1.1, one XML file for all images."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.files import wrap_parse_errors
from .geometry import (
    build_bitmap_box,
    build_ellipse_box,
    build_polygon_box,
    merge_groups,
    rotate_box,
)
from .image_files import check_pixel_count
from .image_paths import ImageLocator
from .records import (
    Annotations,
    Box,
    ImageRecord,
    parse_class_name,
    parse_dimension,
)
from .xml_files import parse_xml

_MAX_XML_MIB = 256


def read_cvat(path: Path, image_dir: Path | None = None) -> Annotations:
    """Read the CVAT file ``path``. ``image_dir`` is inferred by default."""
    root_dir = path.absolute().parent.parent
    defaults = [path.parent / 'images', path.parent, root_dir / 'images']
    locator = ImageLocator(
        [image_dir] if image_dir else defaults, recursive=bool(image_dir)
    )
    images, skipped = [], []
    with wrap_parse_errors(path, 'CVAT labels'):
        root = parse_xml(path, _MAX_XML_MIB)
        if root.find('track') is not None or root.find('image') is None:
            raise ValueError(
                'expected <image> elements and no <track>. Export the task as '
                '"CVAT for images"'
            )
        has_subsets = len({x.get('subset') for x in root.iter('image')}) > 1
        for node in root.iterchildren('image'):
            name, subset = node.attrib['name'], node.get('subset', '')
            size = [parse_dimension(node.get(x)) for x in ('width', 'height')]
            shapes = []
            for shape in node.iterchildren('*'):
                try:
                    box = _read_shape(shape, size)
                except ValueError as error:
                    message = f'line {shape.sourceline}: {error}'
                    raise ValueError(message) from None
                if box:
                    group_id = shape.get('group_id', '0')
                    shapes.append((None if group_id == '0' else group_id, box))
                else:
                    skipped.append(shape.tag)
            # A project's export has a directory of images for each subset.
            full_name = os.path.join(subset, name)
            id_ = os.path.splitext(full_name if has_subsets else name)[0]
            file, boxes = locator.locate(full_name), merge_groups(shapes)
            images.append(ImageRecord(id_, file, size[0], size[1], boxes))
    labels = Annotations.from_images(str(path), 'cvat', images, [str(path)])
    labels.skipped_shapes = skipped
    return labels


def _read_shape(node: Any, size: list[int]) -> Box | None:
    """Return the box of ``node``, or None for a shape with no area."""
    if node.tag not in ('box', 'polygon', 'ellipse', 'mask'):
        return None

    def get_numbers(*keys: str) -> list[float]:
        text = ','.join(node.attrib[key] for key in keys)
        return [float(x) for x in re.split('[,;]', text.strip('; '))]

    name = parse_class_name(node.get('label'))
    degrees = float(node.get('rotation') or 0)
    if node.tag == 'box':
        box = Box.from_corners(name, get_numbers('xtl', 'ytl', 'xbr', 'ybr'))
        return rotate_box(box, degrees, size)
    if node.tag == 'polygon':
        return build_polygon_box(name, get_numbers('points'))
    if node.tag == 'ellipse':
        center, radii = get_numbers('cx', 'cy'), get_numbers('rx', 'ry')
        return build_ellipse_box(name, center, radii, degrees)
    x, y, width, height, *runs = map(
        int, get_numbers('left', 'top', 'width', 'height', 'rle')
    )
    check_pixel_count(width, height)
    if sum(runs) != width * height:
        raise ValueError(
            f'the rle has {sum(runs)} pixels, but the mask is {width}x{height}'
        )
    # Runs alternate between background and object, row by row.
    bitmap = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    return build_bitmap_box(name, bitmap.reshape(height, width), (x, y), size)
