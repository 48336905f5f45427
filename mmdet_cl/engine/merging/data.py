"""The images that ``merge`` trains and tests on."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...annotations import ImageRecord, preparation, read_annotations
from ...annotations.class_checks import check_renames
from ...annotations.duplicates import remove_training_copies
from ...utils.errors import InputError, format_names
from ..addition.data import read_image_directory
from ..addition.history import exclude_images, merge_records, read_history
from .options import MergeOptions

_HELD_OUT_FRACTION, _MAX_HELD_OUT = 0.1, 300


class MergeData(NamedTuple):
    """The checked images of one ``merge``.

    Attributes:
        train: Labelled images of the classes that the branches give.
        val: Labelled test images.
        unlabelled: The unlabelled images to train on.
        held_out: The unlabelled images to test on.
    """

    train: list[ImageRecord]
    val: list[ImageRecord]
    unlabelled: list[ImageRecord]
    held_out: list[ImageRecord]


def _read_labels(
    options: MergeOptions, classes: Sequence[str]
) -> list[list[ImageRecord]]:
    """Return the images of each of ``data``, and then those of any ``val``."""
    paths = [(path, 'train') for path in options.data]
    paths += [(options.val, 'val')] if options.val else []
    sources = [
        read_annotations(path, None, options.rename, split).require_boxes()
        for path, split in paths
    ]
    check_renames(sources, options.rename)
    for source in sources:
        preparation.check_spelling(source, classes)
    return list(map(preparation.load_checked_images, sources))


def read_merge_data(
    options: MergeOptions,
    cfg: Mapping,
    classes: Sequence[str],
    learned: Sequence[str],
) -> MergeData:
    """Read and check the images of ``options``.

    Args:
        options: The options of ``merge``.
        cfg: The composite's config, which points to its earlier labels.
        classes: The composite's classes.
        learned: Those of them that its branches give.
    """
    earlier = read_history(cfg, options.checkpoint, classes, learned)
    train, val = earlier.train, earlier.val
    sources = _read_labels(options, classes)
    if options.val:
        val = sources.pop()
    for images in sources:
        if not options.val:
            images, held_out = preparation.split_train_val(images, learned)
            val = val + held_out
        train = train + images
    train = [
        image._replace(boxes=[x for x in image.boxes if x.name in learned])
        for image in merge_records(train)
    ]
    val = exclude_images(merge_records(val), train)
    names = {x.name for image in train for x in image.boxes if not x.ignore}
    if missing := [name for name in learned if name not in names]:
        raise InputError(
            f'The labelled images of {format_names(missing)} are not found. '
            'Give the labels that they were added with as --data.'
        )
    images = read_image_directory(options.unlabelled, options.max_images)
    images = exclude_images(images, train + val)
    if len(images) < 2:
        raise InputError(
            f'{options.unlabelled} has fewer than 2 images besides the '
            'labelled ones. Give images of what the model already detects.'
        )
    count = max(1, min(round(_HELD_OUT_FRACTION * len(images)), _MAX_HELD_OUT))
    # Their old objects would count as false positives of labelled classes.
    names = {box.name for image in val for box in image.boxes}
    if names & set(classes) - set(learned):
        count = 0
    held_out = random.Random(0).sample(images, count)
    images = exclude_images(images, held_out)
    val = remove_training_copies(train + images, val, options.val or 'DATA')
    return MergeData(train, val, images, held_out)
