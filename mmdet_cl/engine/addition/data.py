"""The images that ``add`` trains and tests on, and the classes it learns."""

import random
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...annotations import (
    Annotations,
    ImageRecord,
    preparation,
    read_annotations,
)
from ...annotations.class_checks import check_class_names, check_renames
from ...annotations.class_directories import is_image, list_files
from ...annotations.duplicates import remove_training_copies
from ...checkpoints import Checkpoint
from ...config.composite import get_added_labels
from ...structures.scenario import normalize_name
from ...utils.errors import InputError, format_names, suggest_name, warn_input
from .history import exclude_images, read_history
from .options import AddClassesOptions


class AdditionData(NamedTuple):
    """The checked labels of one ``add``.

    Attributes:
        train: The training images, with those of earlier runs.
        val: The test images.
        new_classes: The classes to add.
        improved_classes: The classes of the model that train on more images.
        rehearsed_classes: Those of them whose earlier images are in ``train``.
        lost_classes: The added ones whose earlier images are not all found.
    """

    train: list[ImageRecord]
    val: list[ImageRecord]
    new_classes: list[str]
    improved_classes: list[str]
    rehearsed_classes: list[str]
    lost_classes: list[str]


def read_image_directory(
    path: str, max_count: int | None = None
) -> list[ImageRecord]:
    """Return the checked images under ``path``, without boxes.

    Of more than ``max_count``, it returns the same random sample each time.
    """
    files = sorted(filter(is_image, list_files(path)))
    if max_count and len(files) > max_count:
        files = random.Random(0).sample(files, max_count)
    images = [ImageRecord(file, file, 0, 0, []) for file in files]
    if not images:
        raise InputError(f'{path} is not a directory with images in it.')
    annotations = Annotations(path, 'directories', images, [], {})
    return preparation.load_checked_images(annotations)


def check_negatives(
    negatives: Sequence[ImageRecord],
    images: Sequence[ImageRecord],
    classes: Collection[str],
    source: str,
) -> None:
    """Reject ``negatives`` in which ``images`` label one of ``classes``."""
    labelled = [
        x for x in images if any(box.name in classes for box in x.boxes)
    ]
    count = len(negatives) - len(exclude_images(negatives, labelled))
    if count:
        raise InputError(
            f'{count} of the images in {source} have labelled objects of the '
            'added classes, so they cannot be negatives.'
        )


def _select_classes(
    images: Sequence[ImageRecord],
    old_classes: Sequence[str],
    added_classes: Collection[str],
    requested: Sequence[str] | None,
    source: str,
) -> tuple[list[str], list[str]]:
    """Return the classes to add and those to improve.

    Unless ``requested``, they are the first of these that ``images`` label:
    the new classes, the ``added_classes``, or the other ``old_classes``.
    """
    labelled = {
        x.name for image in images for x in image.boxes if not x.ignore
    }
    if not labelled:
        raise InputError(f'{source} labels no objects.')
    new = []
    if labelled - set(old_classes):
        new = preparation.find_new_classes(images, old_classes, source)
    old = [name for name in old_classes if name in labelled]
    added = [name for name in old if name in added_classes]
    if requested is None:
        if new and added:
            warn_input(
                f'{source} also labels {format_names(added)}, which stay as '
                'they are. To train them too, list every class to learn with '
                '--classes.'
            )
        return new, [] if new else added or old
    names = set(map(normalize_name, requested))
    for name in sorted(names - labelled):
        raise InputError(
            f'{source} labels no object of {name!r}. '
            f'{suggest_name(name, labelled)}'
        )
    return [x for x in new if x in names], [x for x in old if x in names]


def _read_sources(options: AddClassesOptions) -> list[Annotations]:
    """Return the labels of ``data``, and those of any ``val``."""
    sources = [
        read_annotations(path, [images], options.rename, split)
        for path, images, split in (
            (options.data, options.images, 'train'),
            (options.val, options.val_images, 'val'),
        )
        if path
    ]
    check_renames(sources, options.rename)
    return sources


def read_test_images(
    options: AddClassesOptions, classes: Sequence[str]
) -> list[ImageRecord]:
    """Return the checked ``val`` of ``options``, for a model's ``classes``."""
    annotations = _read_sources(options)[-1].require_boxes()
    preparation.check_spelling(annotations, classes)
    return preparation.load_checked_images(annotations)


def read_data(
    options: AddClassesOptions, cfg: Mapping, previous: Checkpoint
) -> AdditionData:
    """Read and check the labels of ``options``.

    Args:
        options: The options of ``add``.
        cfg: The config of the model to add to.
        previous: Its checkpoint.
    """
    old = previous.classes
    data, *val_sources = _read_sources(options)
    check_class_names(data, val_sources[0] if val_sources else None, old)
    images = preparation.load_checked_images(data)
    added = [old[label] for label in get_added_labels(cfg['model'])]
    new, improved = _select_classes(
        images, old, added, options.classes, data.source
    )
    earlier = read_history(cfg, previous.path, old, improved)
    earlier_train = exclude_images(earlier.train, images)
    if val_sources:
        train = images + earlier_train
        val = preparation.load_checked_images(val_sources[0].require_boxes())
    elif all(image.boxed for image in images):
        train, val = preparation.split_train_val(images, new + improved)
        train += earlier_train
        val += exclude_images(earlier.val, images)
    else:
        raise InputError(
            f'{data.source} has images without boxes, on which nothing can '
            'be tested. Give others, with boxes, as --val.'
        )
    val = remove_training_copies(train, val, options.val or data.source)
    rehearsed = [name for name in improved if name in earlier.classes]
    if lost := [x for x in improved if x in added and x not in rehearsed]:
        warn_input(
            f'The earlier images of {format_names(lost)} are not found, so '
            'their branch stays beside the new one.'
        )
    return AdditionData(train, val, new, improved, rehearsed, lost)
