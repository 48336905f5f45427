"""Image-level labels, from one directory per class."""

import os
from pathlib import Path

from ..structures.scenario import normalize_name
from ..utils.errors import InputError
from .image_paths import (
    SPLIT_NAMES,
    get_stem,
    get_suffix,
    is_image,
    list_files,
)
from .records import Annotations, Box, ImageRecord

# These indicate a detection dataset whose label files are missing.
_IMAGE_DIRS = {'images', 'jpegimages'}


def read_class_directories(root: str | Path) -> Annotations | None:
    """Read ``<root>/<class>/.../<image>``, or return None for other layouts.

    Those include any with label files, or with images directly in ``root``.
    """
    images, paths = [], list_files(root)
    label_stems = {get_stem(x) for x in paths if is_image(x)}
    label_stems.add('_annotations')  # Roboflow's, in any format
    for path in paths:
        name, *subpath = parts = os.path.relpath(path, root).split(os.sep)
        suffix = get_suffix(path)
        if suffix in ('.xml', '.json') or (
            suffix in ('.txt', '.csv') and get_stem(path) in label_stems
        ):
            return None
        if not is_image(path):
            continue
        if not subpath or name.lower() in _IMAGE_DIRS:
            return None
        if not normalize_name(name):
            raise InputError(f'{path} is in a directory with a blank name.')
        # A class name must be valid text, which a directory's need not be.
        name = os.fsencode(name).decode(errors='backslashreplace')
        boxes = [Box.from_image_label(normalize_name(name))]
        images.append(ImageRecord('/'.join(parts), path, 0, 0, boxes, False))
    classes = sorted({image.boxes[0].name for image in images})
    if not classes or sum(x.lower() in SPLIT_NAMES for x in classes) > 1:
        return None
    return Annotations(str(root), 'directories', images, classes, {})
