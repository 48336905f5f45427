"""Alignment of labels with the actual image size and EXIF orientation."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from ..utils.errors import InputError, warn_input
from ..utils.files import wrap_parse_errors
from .geometry import transform_box
from .image_files import ImageHeader, read_image_header
from .records import Box, ImageRecord

_EDGE_TOLERANCE = 2  # pixels by which tools overshoot an edge
# With this many images, some box would exceed a size that is merely wrong.
_MIN_UPSCALED_IMAGES = 10
# EXIF orientations that swap the axes, and whether each then mirrors x and y.
_TRANSPOSE_FLIPS = {
    5: (False, False),
    6: (True, False),
    7: (True, True),
    8: (False, True),
}


def get_box_extent(image: ImageRecord) -> tuple[float, float]:
    """Return the maximum x2 and y2 of the boxes of ``image``."""
    _, _, right, bottom = zip((0, 0, 0, 0), *(box.bbox for box in image.boxes))
    return max(right), max(bottom)


def clip_to_image(
    image: ImageRecord,
    decode: bool = False,
    box_extent: Sequence[float] | None = None,
) -> ImageRecord:
    """Return a record with the actual image size, and clipped boxes.

    The size follows the EXIF orientation, as in mmdet. Boxes are scaled if
    the image was resized after labelling, and empty ones are dropped.

    Args:
        image: The record, whose file is opened.
        decode: Whether to decode the pixels, to detect a corrupt file.
        box_extent: The extent of all boxes, if ``image`` has only a subset.
    """
    header = read_image_header(image.path, decode)
    return _align_boxes(image, header, box_extent)


def clip_to_images(
    images: Iterable[ImageRecord], decode: bool = False
) -> list[ImageRecord]:
    """Apply :func:`clip_to_image` to those of ``images`` that exist.

    Where an image's boxes fit both its actual size and the one in its labels,
    the other images decide whether it was resized.
    """
    pairs = [
        (x, read_image_header(x.path, decode))
        if os.path.isfile(x.path)
        else (x, None)
        for x in images
    ]
    fits = [
        _test_sizes(image, header, get_box_extent(image))
        for image, header in pairs
        if header and image.boxes and _has_other_size(image, header)
    ]
    verdicts = {stated for stated, actual in fits if stated != actual}
    if not verdicts and fits.count((True, True)) >= _MIN_UPSCALED_IMAGES:
        verdicts = {True}
    is_resized = verdicts.pop() if len(verdicts) == 1 else None
    aligned = [
        _align_boxes(image, header, None, is_resized) if header else image
        for image, header in pairs
    ]
    if count := sum(x and (not y or bool(is_resized)) for x, y in fits):
        warn_input(
            f'Scaled the boxes of {count} images that were resized after '
            'labelling.'
        )
    return aligned


def _align_boxes(
    image: ImageRecord,
    header: ImageHeader,
    extent: Sequence[float] | None,
    is_resized: bool | None = None,
) -> ImageRecord:
    width, height, _ = header
    boxes = image.boxes
    if boxes and image.boxed and (image.width, image.height) != header[:2]:
        extent = extent or get_box_extent(image)
        with wrap_parse_errors(image.path, 'the masks of this image'):
            if _has_other_size(image, header):
                boxes = _scale_boxes(image, header, extent, is_resized)
            elif _has_unrotated_size(image, header):
                boxes = _orient_boxes(image, header, extent)
    clipped = []
    for name, (x1, y1, x2, y2), ignore, mask in boxes:
        bbox = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        if (box := Box(name, bbox, ignore, mask)).has_area:
            clipped.append(box)
    return image._replace(width=width, height=height, boxes=clipped)


def _has_unrotated_size(image: ImageRecord, header: ImageHeader) -> bool:
    is_transposed = (image.height, image.width) == header[:2]
    return is_transposed and header.orientation in _TRANSPOSE_FLIPS


def _has_other_size(image: ImageRecord, header: ImageHeader) -> bool:
    """Return whether the labels state a size that EXIF does not explain."""
    error = max(abs(image.width - header[0]), abs(image.height - header[1]))
    return (
        image.boxed
        and min(image.width, image.height) > 0
        and error > _EDGE_TOLERANCE
        and not _has_unrotated_size(image, header)
    )


def _test_sizes(
    image: ImageRecord, header: ImageHeader, extent: Sequence[float]
) -> tuple[bool, bool]:
    """Return whether ``extent`` fits the stated size, and the actual one."""
    right, bottom = (x - _EDGE_TOLERANCE for x in extent)
    return (
        right <= image.width and bottom <= image.height,
        right <= header.width and bottom <= header.height,
    )


def _scale_boxes(
    image: ImageRecord,
    header: ImageHeader,
    extent: Sequence[float],
    is_resized: bool | None,
) -> list[Box]:
    """Return boxes in actual pixels, for labels that state another size."""
    width, height, _ = header
    fits_stated, fits_actual = _test_sizes(image, header, extent)
    if fits_stated != fits_actual:
        is_resized = fits_stated
    elif is_resized is None and (
        not fits_stated or (image.height, image.width) == (width, height)
    ):
        is_resized = False  # the stated size is wrong, or swapped
    if is_resized is False:
        return image.boxes
    scales = width / image.width, height / image.height
    mismatch = (
        f'{image.path} is {width}x{height}, but its labels say '
        f'{image.width}x{image.height}'
    )
    # Either side may have been rounded by a pixel.
    if abs(scales[0] - scales[1]) > 1 / image.width + 1 / image.height:
        raise InputError(
            f'{mismatch}, so it may have been cropped, padded or stretched '
            'after labelling. Use the original image, or correct the size if '
            'the boxes were drawn on this one.'
        )
    if is_resized is None:
        raise InputError(
            f'{mismatch}, and the boxes fit both. Use the original image, or '
            'correct the size if the boxes were drawn on this one. In a '
            'config, try the output of `mmdet-cl convert`, which compares all '
            'images.'
        )
    matrix = np.array([[scales[0], 0, 0], [0, scales[1], 0]])
    return [transform_box(x, matrix, (width, height)) for x in image.boxes]


def _orient_boxes(
    image: ImageRecord, header: ImageHeader, extent: Sequence[float]
) -> list[Box]:
    """Return upright boxes, for labels that have the unrotated image size.

    Some tools annotate the unrotated pixels, and others only copy their size.
    """
    width, height, orientation = header
    fits_stored, fits_displayed = _test_sizes(image, header, extent)
    if fits_displayed == fits_stored:
        raise InputError(
            f'{image.path} is displayed as {width}x{height} by its EXIF '
            f'rotation, but its labels say {height}x{width}, so the boxes '
            f'could be drawn either way. Correct the size if they were drawn '
            'on the upright image, or else remove the rotation tag.'
        )
    if fits_displayed:
        return image.boxes
    flip_x, flip_y = _TRANSPOSE_FLIPS[orientation]
    matrix = np.array(
        [
            [0, -1, width] if flip_x else [0, 1, 0],
            [-1, 0, height] if flip_y else [1, 0, 0],
        ],
        float,
    )
    return [transform_box(x, matrix, (width, height)) for x in image.boxes]
