"""Masks for the objects that are labelled only with a box."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as mask_utils

from ..annotations import ImageRecord

_UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
_GRID_SIZE = 56
_MAX_MASKS_PER_CLASS = 100


def is_valid_mask(mask: Any, height: int, width: int) -> bool:
    """Return whether mmdet can load ``mask``, a COCO segmentation."""
    if isinstance(mask, dict):
        return 'counts' in mask and list(mask.get('size', ())) == [
            height,
            width,
        ]
    return bool(_select_polygons(mask or []))


def _select_polygons(mask: list) -> list:
    return [x for x in mask if len(x) >= 6 and len(x) % 2 == 0]


def _crop_mask(mask: Any, bbox: tuple, height: int, width: int) -> np.ndarray:
    """Return the part of ``mask`` in ``bbox``, resized to a square grid."""
    corner, size = np.array(bbox[:2]), np.subtract(bbox[2:], bbox[:2])
    if isinstance(mask, list):
        polygons = [
            ((np.reshape(x, (-1, 2)) - corner) / size * _GRID_SIZE).ravel()
            for x in _select_polygons(mask)
        ]
        parts = mask_utils.frPyObjects(polygons, _GRID_SIZE, _GRID_SIZE)
        return mask_utils.decode(mask_utils.merge(parts))
    if isinstance(mask['counts'], list):
        mask = mask_utils.frPyObjects(mask, height, width)
    scale = _GRID_SIZE / size
    # Boxes refer to pixels' corners, but OpenCV to their centres.
    matrix = np.column_stack([np.diag(scale), (0.5 - corner) * scale - 0.5])
    return cv2.warpAffine(mask_utils.decode(mask), matrix, (_GRID_SIZE,) * 2)


def compute_mean_shapes(
    images: Iterable[ImageRecord],
) -> dict[str, np.ndarray]:
    """Return the mean mask of each class that has objects with and without.

    Each is a (K, 2) polygon, in units of the box's width and height.
    """
    masked, unmasked = defaultdict(list), set()
    for image in images:
        size = image.height, image.width
        for box in image.boxes:
            if not is_valid_mask(box.mask, *size):
                unmasked.add(box.name)
            elif not box.ignore:
                masked[box.name].append((box.mask, box.bbox, *size))
    shapes = {}
    for name in unmasked & masked.keys():
        crops = [_crop_mask(*x) for x in masked[name][:_MAX_MASKS_PER_CLASS]]
        mean = np.mean(crops, axis=0)
        contours, _ = cv2.findContours(
            (mean >= mean.max() / 2).astype(np.uint8),
            cv2.RETR_EXTERNAL,
            cv2.CHAIN_APPROX_SIMPLE,
        )
        contour = max(contours, key=cv2.contourArea)[:, 0]
        if len(contour) >= 3:
            shapes[name] = contour / (_GRID_SIZE - 1)
    return shapes


def fill_missing_masks(info: dict, shapes: Mapping[int, np.ndarray]) -> None:
    """Give each of the ``instances`` of ``info`` a valid ``mask``, in place.

    Args:
        info: An entry of a dataset.
        shapes: By label, a result of :func:`compute_mean_shapes`. The mask of
            any other label is its box.
    """
    for instance in info['instances']:
        if not is_valid_mask(
            instance.get('mask'), info['height'], info['width']
        ):
            start, end = np.reshape(instance['bbox'], (2, 2))
            shape = shapes.get(instance['bbox_label'], _UNIT_SQUARE)
            instance['mask'] = [
                (start + shape * (end - start)).ravel().tolist()
            ]
