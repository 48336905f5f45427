"""Optional unlabelled images and old-class exemplars, for replay."""

import os
from collections.abc import Mapping, Sequence

from ..utils.errors import InputError, format_names
from .class_checks import check_spelling
from .image_paths import is_image, list_files
from .reader import PathLike, read_annotations
from .records import Box, ImageRecord
from .selection import check_images

REPLAY_SOURCE_KEYS = ('unlabelled', 'old_sample')


def read_replay_sources(
    sources: Mapping, old_classes: Sequence[str]
) -> dict[str, list[ImageRecord]]:
    """Return the images of each configured source, by its key.

    Args:
        sources: Paths under :data:`REPLAY_SOURCE_KEYS`, and any ``rename``.
        old_classes: The classes of the teacher.
    """
    images = {}
    if path := sources.get('unlabelled'):
        images['unlabelled'] = _read_unlabelled(path, old_classes[0])
    if labels := sources.get('old_sample'):
        images['old_sample'] = _read_old_sample(
            labels, old_classes, sources.get('rename')
        )
    return images


def _read_unlabelled(path: PathLike, placeholder: str) -> list[ImageRecord]:
    """Return the images under ``path``, with a box of class ``placeholder``.

    The box is not trained on. Some pipelines drop an image that has none.
    """
    images = [
        ImageRecord(file, file, 0, 0, [Box.from_image_label(placeholder)])
        for file in filter(is_image, list_files(os.path.expanduser(path)))
    ]
    if not images:
        raise InputError(f'{path} is not a directory with images in it.')
    return images


def _read_old_sample(
    source: PathLike, old_classes: Sequence[str], rename: Mapping | None
) -> list[ImageRecord]:
    """Return the images of ``source`` with an object of ``old_classes``."""
    annotations = read_annotations(source, rename=rename).require_boxes()
    check_spelling(annotations, old_classes)
    images = [
        image
        for image in annotations.images
        if any(b.name in old_classes and not b.ignore for b in image.boxes)
    ]
    if not images:
        raise InputError(
            f'{annotations.source} labels none of the old classes '
            f'({format_names(old_classes)}).'
        )
    check_images(annotations, images)
    return images
