"""The labels of earlier ``add`` runs, which a model's config points to."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...annotations import ImageRecord, read_annotations
from ...utils.storage import write_bytes_atomically
from .outputs import INPUTS_DIRECTORY

HISTORY_KEY = 'addition_history'


class EarlierLabels(NamedTuple):
    """What earlier runs trained and tested on.

    Attributes:
        train: Their training images, with today's class names.
        val: Their test images, likewise.
        classes: The classes of which ``train`` has every training image.
    """

    train: list[ImageRecord]
    val: list[ImageRecord]
    classes: set[str]


def build_history_entry(
    train: Path | str,
    val: Path | str,
    classes: Sequence[str],
    learned: Sequence[str],
) -> dict:
    """Return the entry of one run, for the list under ``HISTORY_KEY``.

    Args:
        train: Its COCO file of training labels.
        val: Its COCO file of test labels.
        classes: The classes of its model.
        learned: Those of them that it trained.
    """
    # `names` are as in the files, and `edit` updates `labels`.
    return dict(
        train=str(train),
        val=str(val),
        names=list(learned),
        labels=list(map(classes.index, learned)),
    )


def _find_file(path: str, checkpoint: str) -> Path | None:
    # The output directory may have been moved.
    moved = Path(checkpoint).parent / INPUTS_DIRECTORY / Path(path).name
    return next(filter(Path.is_file, (Path(path), moved)), None)


def copy_history(cfg: dict, checkpoint: str, out_dir: Path) -> None:
    """Copy the label files that ``cfg`` points to, and point to the copies.

    Args:
        cfg: A config, which is changed in place.
        checkpoint: The path of its checkpoint.
        out_dir: The directory of a later model, which then needs no other.
    """
    directory = out_dir / INPUTS_DIRECTORY
    directory.mkdir(parents=True, exist_ok=True)
    for entry in cfg.get(HISTORY_KEY) or ():
        for split in ('train', 'val'):
            if file := _find_file(entry[split], checkpoint):
                write_bytes_atomically(
                    directory / file.name, file.read_bytes()
                )
                entry[split] = str(directory / file.name)


def _read_images(
    path: str, checkpoint: str, names: Mapping[str, str]
) -> list[ImageRecord] | None:
    """Return images with the boxes of ``names``, or None if one is lost."""
    file = _find_file(path, checkpoint)
    if file is None:
        return None
    images = read_annotations(file).images
    if not all(os.path.isfile(image.path) for image in images):
        return None
    return [
        image._replace(
            boxes=[
                box._replace(name=names[box.name])
                for box in image.boxes
                if box.name in names
            ]
        )
        for image in images
    ]


def merge_records(images: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return one record for each file, with each class's latest boxes."""
    merged: dict[str, ImageRecord] = {}
    for image in images:
        key = os.path.realpath(image.path)
        names = {box.name for box in image.boxes}
        earlier = merged[key].boxes if key in merged else []
        boxes = [box for box in earlier if box.name not in names]
        merged[key] = image._replace(boxes=boxes + image.boxes)
    return list(merged.values())


def read_history(
    cfg: Mapping,
    checkpoint: str,
    classes: Sequence[str],
    selected: Collection[str],
) -> EarlierLabels:
    """Read the labels that the ``selected`` classes were trained on.

    Args:
        cfg: The config that ``add`` wrote.
        checkpoint: The path of its checkpoint.
        classes: The names of the model's labels.
        selected: The classes to read.
    """
    train: list[ImageRecord] = []
    val: list[ImageRecord] = []
    complete, incomplete = set[str](), set[str]()
    for entry in cfg.get(HISTORY_KEY) or ():
        names = {
            name: classes[label]
            for name, label in zip(entry['names'], entry['labels'])
            if 0 <= label < len(classes) and classes[label] in selected
        }
        if not names:
            continue
        images = _read_images(entry['train'], checkpoint, names)
        (incomplete if images is None else complete).update(names.values())
        train += images or ()
        val += _read_images(entry['val'], checkpoint, names) or ()
    train = merge_records(train)
    val = exclude_images(merge_records(val), train)
    return EarlierLabels(train, val, complete - incomplete)


def exclude_images(
    images: Sequence[ImageRecord], others: Sequence[ImageRecord]
) -> list[ImageRecord]:
    """Return those of ``images`` whose files are not among ``others``."""
    paths = {os.path.realpath(image.path) for image in others}
    return [x for x in images if os.path.realpath(x.path) not in paths]
