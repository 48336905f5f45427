"""Boxes from other shapes, and transforms that keep masks aligned."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as mask_utils

from .image_files import check_pixel_count
from .records import Box

_NUM_ELLIPSE_POINTS = 32


def build_polygon_box(name: str, points: Any) -> Box:
    """Return the box around ``points``, (N, 2), with them as its mask."""
    points = np.array(points, float).reshape(-1, 2)
    if not len(points):
        raise ValueError(f'a shape of {name!r} has no points')
    (x1, y1), (x2, y2) = points.min(0).tolist(), points.max(0).tolist()
    mask = [points.ravel().tolist()] if len(points) > 2 else None
    return Box(name, (x1, y1, x2, y2), mask=mask)


def build_ellipse_box(
    name: str,
    center: Sequence[float],
    radii: Sequence[float],
    degrees: float = 0,
) -> Box:
    """Return the box and polygon of an ellipse, rotated clockwise."""
    axes = _build_rotation(degrees) * radii
    angles = np.linspace(0, 2 * np.pi, _NUM_ELLIPSE_POINTS, endpoint=False)
    points = (axes @ [np.cos(angles), np.sin(angles)]).T + center
    (x, y), (dx, dy) = center, np.hypot(*axes.T).tolist()
    mask = [points.ravel().tolist()]
    return Box(name, (x - dx, y - dy, x + dx, y + dy), mask=mask)


def build_bitmap_box(
    name: str, bitmap: np.ndarray, origin: Sequence[int], size: Sequence[int]
) -> Box:
    """Return the box and RLE of a cropped mask.

    Args:
        name: The class.
        bitmap: (H, W), nonzero on the object.
        origin: The (x, y) of its first pixel in the image.
        size: The (width, height) of the image.
    """
    if min(size) <= 0:
        raise ValueError(f'a mask of {name!r} needs the size of its image')
    check_pixel_count(*size)
    shift = np.array([[1, 0, origin[0]], [0, 1, origin[1]]], float)
    rle = _encode_rle(_warp_bitmap(bitmap > 0, shift, size))
    return Box(name, get_mask_bounds(rle), mask=rle)


def get_mask_bounds(mask: list | dict) -> tuple[float, float, float, float]:
    """Return the (x1, y1, x2, y2) around ``mask``, which is in COCO's form."""
    if isinstance(mask, list):
        return build_polygon_box('', np.concatenate(mask)).bbox
    x, y, width, height = mask_utils.toBbox(_compress_rle(mask)).tolist()
    return x, y, x + width, y + height


def merge_groups(shapes: Iterable[tuple[Hashable, Box]]) -> list[Box]:
    """Merge the polygons of each occluded object into one box.

    Args:
        shapes: Pairs of a group id, or None, and a box. Polygons with the same
            group id and class are parts of one object.
    """
    groups: dict[Hashable, list[Box]] = {}
    for index, (group_id, box) in enumerate(shapes):
        is_part = group_id is not None and isinstance(box.mask, list)
        key = (group_id, box.name) if is_part else index
        groups.setdefault(key, []).append(box)
    boxes = []
    for box, *others in groups.values():
        if others:
            mask = [x for part in (box, *others) for x in part.mask or ()]
            box = box._replace(bbox=get_mask_bounds(mask), mask=mask)
        boxes.append(box)
    return boxes


def rotate_box(box: Box, degrees: float, size: Sequence[int]) -> Box:
    """Return the box around ``box`` rotated clockwise about its center.

    Corners that the rotation moves out of the image are clipped to ``size``,
    its (width, height) in the labels, which may be 0.
    """
    if not math.isfinite(degrees):
        raise ValueError(f'a {box.name!r} has the rotation {degrees}')
    if not degrees % 360:
        return box
    x1, y1, x2, y2 = box.bbox
    center, rotation = [(x1 + x2) / 2, (y1 + y2) / 2], _build_rotation(degrees)
    matrix = np.column_stack([rotation, center - rotation @ center])
    box = transform_box(box, matrix, size)
    if center[0] < size[0] and center[1] < size[1]:
        x1, y1, x2, y2 = box.bbox
        box = box._replace(bbox=(x1, y1, min(x2, size[0]), min(y2, size[1])))
    return box


def transform_box(box: Box, matrix: np.ndarray, size: Sequence[int]) -> Box:
    """Apply the affine ``matrix``, (2, 3), to ``box`` and its mask.

    ``size`` is the (width, height) of the transformed image, for an RLE.
    """

    def transform_points(values: Any) -> np.ndarray:
        return np.reshape(values, (-1, 2)) @ matrix[:, :2].T + matrix[:, 2]

    x1, y1, x2, y2 = box.bbox
    corners = transform_points([x1, y1, x2, y1, x2, y2, x1, y2])
    mask = box.mask
    if isinstance(mask, list):
        mask = [transform_points(x).ravel().tolist() for x in mask]
    elif mask:
        bitmap = mask_utils.decode(_compress_rle(mask))
        mask = _encode_rle(_warp_bitmap(bitmap, matrix, size))
    return box._replace(bbox=build_polygon_box('', corners).bbox, mask=mask)


def _build_rotation(degrees: float) -> np.ndarray:
    """Return the (2, 2) matrix of a clockwise rotation, with y downwards."""
    cos, sin = (f(math.radians(degrees)) for f in (math.cos, math.sin))
    return np.array([[cos, -sin], [sin, cos]]).round(12)  # exact at 90


def _warp_bitmap(
    bitmap: np.ndarray, matrix: np.ndarray, size: Sequence[int]
) -> np.ndarray:
    # OpenCV's coordinates are those of pixel centers.
    shift = matrix[:, 2] + matrix[:, :2].sum(1) / 2 - 0.5
    return cv2.warpAffine(
        np.ascontiguousarray(bitmap, np.uint8),
        np.column_stack([matrix[:, :2], shift]),
        tuple(size),
        flags=cv2.INTER_NEAREST,
    )


def _compress_rle(rle: dict) -> dict:
    height, width = rle['size']
    check_pixel_count(width, height)
    if isinstance(rle['counts'], list):
        return mask_utils.frPyObjects(rle, height, width)
    return rle


def _encode_rle(bitmap: np.ndarray) -> dict:
    rle = mask_utils.encode(np.asfortranarray(bitmap))
    return dict(size=list(bitmap.shape), counts=rle['counts'].decode())
