"""Checks and repairs that every label format gets, without its images."""

import os
from collections import Counter

from ..utils.errors import InputError, format_names, warn_input
from .records import Annotations, Box, ImageRecord


def repair_labels(labels: Annotations) -> Annotations:
    """Merge repeated images, and report what ``labels`` had to skip."""
    for image in labels.images:
        if image.boxes and all(map(_is_normalized, image.boxes)):
            raise InputError(
                f'{labels.source}: the boxes of {image.path} lie within its '
                'first pixel, so they seem to be normalized from 0 to 1. '
                'Multiply them by the image size, to give pixels.'
            )
    if labels.format != 'voc':  # its reader compares the files of an image
        _merge_repeated_images(labels)
    if labels.num_empty:
        warn_input(
            f'{labels.source}: skipped {labels.num_empty} boxes with no area.'
        )
    if counts := Counter(labels.skipped_shapes):
        warn_input(
            f'{labels.source}: skipped {counts.total()} shapes that have no '
            f'box, of type {format_names(sorted(counts))}.'
        )
    return labels


def _is_normalized(box: Box) -> bool:
    x1, y1, x2, y2 = box.bbox
    return (
        max(x1, y1, x2 - x1, y2 - y1) <= 1
        and min(x2 - x1, y2 - y1) < 1  # not a box of one whole pixel
    )


def _merge_repeated_images(labels: Annotations) -> None:
    """Give each file one record, with the distinct boxes of all its ids."""
    images: dict[str, ImageRecord] = {}
    for image in labels.images:
        key = os.path.normpath(image.path)
        if (first := images.setdefault(key, image)) is image:
            continue
        sizes = {(x.width, x.height) for x in (first, image)} - {(0, 0)}
        if len(sizes) > 1:
            raise InputError(
                f'{labels.source} lists {image.path} as {first.id!r} and '
                f'{image.id!r}, with different sizes.'
            )
        labels.id_aliases[str(image.id)] = str(first.id)
        if first.boxed == image.boxed:
            known = {box[:3] for box in first.boxes}
            first.boxes.extend(x for x in image.boxes if x[:3] not in known)
        elif image.boxes and (image.boxed or not first.boxes):
            images[key] = image._replace(id=first.id)
    labels.images = list(images.values())
