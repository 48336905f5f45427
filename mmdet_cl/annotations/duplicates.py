"""Detection of validation images that are also trained on."""

import hashlib
import os
from collections.abc import Sequence

from ..utils.errors import InputError, warn_input
from .records import ImageRecord


def remove_training_copies(
    train: Sequence[ImageRecord], val: Sequence[ImageRecord], source: str
) -> list[ImageRecord]:
    """Return ``val`` without the byte-for-byte copies of ``train`` images.

    Warns with their count, and raises if no image is left.

    Args:
        train: The training images.
        val: The validation images.
        source: The label path of ``val``, for messages.
    """
    sizes = {x.path: os.path.getsize(x.path) for x in (*train, *val)}
    shared = {sizes[x.path] for x in train} & {sizes[x.path] for x in val}
    hashes = {x: _hash_file(x) for x in sizes if sizes[x] in shared}
    trained = {hashes[x.path] for x in train if x.path in hashes}
    copies = [x.path for x in val if hashes.get(x.path) in trained]
    if copies and len(copies) == len(val):
        raise InputError(
            f'All {len(val)} validation images of {source} are copies of '
            'training images, so nothing can be tested. Give others as --val.'
        )
    if copies:
        warn_input(
            f'{len(copies)} of the images in {source}, such as {copies[0]}, '
            'are copies of training images, and are left out of the score.'
        )
    return [x for x in val if hashes.get(x.path) not in trained]


def _hash_file(path: str) -> bytes:
    with open(path, 'rb') as file:
        return hashlib.file_digest(file, 'sha256').digest()
