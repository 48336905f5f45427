"""The size and validity of an image, as mmdet's pipelines load it."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ..utils.files import wrap_parse_errors

MAX_MEGAPIXELS = 178  # Pillow refuses to open more
_LIMIT_ERROR = (
    f'it exceeds the limit of {MAX_MEGAPIXELS} megapixels. Downscale it, or '
    'split it into tiles'
)
_MIN_16_BIT_RANGE = 2**14  # 64 levels in the top 8 bits
_EXIF_ERRORS = SyntaxError, ValueError, struct.error, UserWarning


class ImageHeader(NamedTuple):
    """The displayed size in pixels, and the EXIF orientation from 1 to 8."""

    width: int
    height: int
    orientation: int = 1


def check_pixel_count(width: int, height: int) -> None:
    """Raise ``ValueError`` for a size above :data:`MAX_MEGAPIXELS`."""
    if width * height > MAX_MEGAPIXELS * 10**6:
        raise ValueError(f'at {width}x{height}, {_LIMIT_ERROR}')


def read_image_header(path: str, decode: bool = False) -> ImageHeader:
    """Return the header of the image ``path``.

    Args:
        path: The file.
        decode: Whether to decode the pixels too, and raise if the file is
            corrupt or mmdet's loader would discard its content.
    """
    with wrap_parse_errors(path, 'an image'):
        orientation = 1
        try:
            with _open_image(path) as file:
                width, height = file.size
                check_pixel_count(width, height)
                # Not getexif(): it decodes PNGs, and unlike OpenCV reads XMP.
                content = file.info.get('exif')
        except UnidentifiedImageError:
            decode, content = True, None  # OpenCV has more formats
        if content:
            try:
                orientation = _parse_orientation(content)
            except _EXIF_ERRORS:
                decode = True  # only OpenCV knows what it salvages
        if decode:
            height, width = _decode_image(path).shape[:2]
        elif orientation in (5, 6, 7, 8):
            width, height = height, width
    return ImageHeader(width, height, orientation)


def check_bit_depth(path: str) -> None:
    """Raise if conversion to 8 bits would discard the content of ``path``."""
    if not path.lower().endswith(('.png', '.tif', '.tiff')):
        return
    with wrap_parse_errors(path, 'an image'):
        try:
            with _open_image(path) as file:
                # Pillow reports 16-bit colour only in the decoder's arguments.
                layout = str([tile.args for tile in file.tile[:1]])
                is_deep = file.mode[0] in 'IF' or ';16' in layout
        except UnidentifiedImageError:
            is_deep = True
        if is_deep:
            _decode_image(path)


@contextmanager
def _open_image(path: str) -> Iterator[ImageFile.ImageFile]:
    try:
        # Pillow warns about large images and damaged metadata.
        with warnings.catch_warnings(action='ignore'), Image.open(path) as x:
            yield x
    except Image.DecompressionBombError:
        raise ValueError(_LIMIT_ERROR) from None


def _parse_orientation(content: bytes) -> int:
    with warnings.catch_warnings(action='error'):
        exif = Image.Exif()
        exif.load(content)
        return exif.get(ExifTags.Base.Orientation, 1)


def _decode_image(path: str) -> np.ndarray:
    """Decode as ``mmcv.imread`` does, which would import torch."""
    content = np.frombuffer(Path(path).read_bytes(), np.uint8)
    if not content.size:
        raise ValueError('the file is empty')
    for flags in cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH, cv2.IMREAD_UNCHANGED:
        try:
            pixels = cv2.imdecode(content, flags)
        except cv2.error as error:
            raise ValueError(f'OpenCV reports {error.err!r}') from None
        if pixels is not None:
            break
    else:
        raise ValueError(
            'it is truncated, corrupt or in a format that OpenCV cannot decode'
        )
    check_pixel_count(*pixels.shape[1::-1])
    if pixels.dtype not in (np.uint8, np.uint16):
        raise ValueError(
            f'its pixels are {pixels.dtype}, which mmdet cannot load. Convert '
            'it to 8 bits'
        )
    if pixels.dtype == np.uint16 and np.ptp(pixels) < _MIN_16_BIT_RANGE:
        levels = np.unique(pixels)
        if (count := len(np.unique(levels >> 8))) < len(levels):
            raise ValueError(
                f'its 16-bit values span only {levels[0]} to {levels[-1]}. '
                f'mmdet keeps the top 8 bits, which leaves {count} of 256 '
                'levels. Rescale it to 8 bits'
            )
    return pixels
