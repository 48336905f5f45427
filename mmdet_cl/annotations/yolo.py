"""YOLO text labels, one file for each image."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from ..utils.errors import InputError, format_names, warn_input
from ..utils.files import read_lines, wrap_read_errors
from .image_files import read_image_header
from .image_paths import (
    fold_name,
    get_stem,
    get_suffix,
    is_image,
    list_directory,
    list_files,
)
from .records import Annotations, ImageRecord
from .yolo_config import (
    YoloClasses,
    find_classes,
    is_names_file,
    read_classes,
    read_split_entries,
    resolve_entry,
)
from .yolo_lines import is_yolo_file, read_boxes

_IMAGE_DIRS = 'images', 'Images', 'JPEGImages'
_LABEL_DIRS = 'labels', 'Labels'
_PAIRED_DIRS = {*_IMAGE_DIRS, *_LABEL_DIRS}
Pairs = dict[str, str | None]  # each image's label file


def read_yolo_yaml(
    path: Path, image_dir: Path | None = None, split: str = 'train'
) -> Annotations:
    """Read ``split`` of the YAML file ``path``, or else its only split."""
    classes = read_classes(path)
    other_split = 'val' if split == 'train' else 'train'
    entries = read_split_entries(path, split)
    sources = []
    for entry in entries or read_split_entries(path, other_split):
        if not (source := resolve_entry(entry, path.parent)):
            raise InputError(f'{path} names {entry}, which does not exist.')
        sources.append(source)
    pairs: Pairs = {}
    for source in sources or [path.parent]:
        pairs |= _pair_files(source, image_dir, is_declared=bool(sources))
    return _read_pairs(path, pairs, classes)


def read_yolo(path: Path, image_dir: Path | None = None) -> Annotations:
    """Read ``path``, a directory of images or labels, or a list of images."""
    return _read_pairs(path, _pair_files(path, image_dir, is_declared=False))


def has_val_split(path: str | Path) -> bool:
    """Return whether the YAML file ``path`` has separate val images."""
    train, val = (
        [resolve_entry(x, Path(path).parent) for x in entries]
        for entries in (read_split_entries(path, x) for x in ('train', 'val'))
    )
    if not (train and val and all(val)) or set(val) & set(train):
        return False
    # Roboflow names every split, even one that it leaves empty.
    return any(
        x and (x.is_file() or any(map(is_image, list_files(x)))) for x in val
    )


def list_label_files(directory: Path) -> list[str]:
    """Return the text files under ``directory`` and its ``labels`` twin."""
    twins = _swap_directory(directory, _IMAGE_DIRS, _LABEL_DIRS)
    return _filter_text(
        [x for d in (directory, *twins) for x in list_files(d)]
    )


def _filter_text(paths: Sequence[str]) -> list[str]:
    return [
        os.path.abspath(x)
        for x in paths
        if get_suffix(x) == '.txt' and not is_names_file(x)
    ]


def _swap_directory(
    directory: str | Path, old: Sequence[str], new: Sequence[str]
) -> list[Path]:
    """Return ``directory`` with its last ``old`` component as a ``new``."""
    parts = Path(os.path.abspath(directory)).parts
    for i in reversed(range(len(parts))):
        if parts[i] in old:
            paths = (Path(*parts[:i], x, *parts[i + 1 :]) for x in new)
            return [x for x in paths if x.is_dir()][:1]
    return []


def _pair_files(
    source: Path, image_dir: Path | None, is_declared: bool
) -> Pairs:
    """Match the images of ``source`` to their label files.

    Args:
        source: A directory, or a list of images.
        image_dir: The directory of the images, if not the conventional one.
        is_declared: Whether a YAML file names ``source`` as a split.
    """
    if source.is_file():
        images = _read_image_list(source, image_dir)
        directories = {os.path.dirname(x) for x in images}
        for directory in list(directories):
            twins = _swap_directory(directory, _IMAGE_DIRS, _LABEL_DIRS)
            directories.update(map(str, twins))
        files = [x for d in sorted(directories) for x in list_directory(d)]
        return _match_files(images, _filter_text(files), by_stem=False)
    twins = _swap_directory(source, _LABEL_DIRS, _IMAGE_DIRS)
    images = []
    for root in [image_dir] if image_dir else [source, *twins]:
        images = images or list(filter(is_image, list_files(root)))
    labels = list_label_files(source)
    pairs = _match_files(list(map(os.path.abspath, images)), labels, True)
    unused = sorted(set(labels) - set(pairs.values()))
    if orphans := list(filter(is_yolo_file, unused)):
        raise InputError(
            f'{source}: the images of {len(orphans)} YOLO label files are '
            f'missing: {format_names(orphans, 3)}.'
        )
    # Other images there may be unlabelled, or belong to another split.
    labelled_dirs = {os.path.dirname(x) for x in pairs if pairs[x]}
    used = {
        image: label
        for image, label in pairs.items()
        if label
        or not image_dir
        and (is_declared or os.path.dirname(image) in labelled_dirs)
    }
    if used and (unused := sorted(pairs.keys() - used.keys())):
        warn_input(
            f'{source}: skipped {len(unused)} images with no label file, such '
            f'as {unused[0]}. An empty one marks an image as background.'
        )
    return used


def _match_files(
    images: Sequence[str], labels: Sequence[str], by_stem: bool
) -> Pairs:
    """Match by path or, with ``by_stem``, also by a stem that is unique."""

    def get_key(path: str) -> tuple[str, ...]:
        *parents, stem = os.path.splitext(path)[0].split(os.sep)
        return *(x for x in parents if x not in _PAIRED_DIRS), stem

    # labels/a.txt takes precedence over images/a.txt, as in Ultralytics.
    by_key = {get_key(x): x for x in labels}
    pairs = {x: by_key.get(get_key(x)) for x in images}
    if by_stem:
        unused = set(by_key.values()) - set(pairs.values())
        stems = {x: fold_name(get_stem(x)) for x in (*images, *unused)}
        counts = Counter(stems.values())
        unique = {stems[x]: x for x in unused if counts[stems[x]] == 2}
        pairs = {x: pairs[x] or unique.get(stems[x]) for x in images}
    return pairs


def _read_image_list(path: Path, image_dir: Path | None) -> list[str]:
    with wrap_read_errors(path, 'a list of images'):
        lines = [line.replace('\\', '/') for _, line in read_lines(path)]
    directory = image_dir or path.parent
    images = {x: resolve_entry(PurePosixPath(x), directory) for x in lines}
    if missing := [line for line, image in images.items() if not image]:
        raise InputError(
            f'{path}: {len(missing)} of {len(images)} images are missing: '
            f'{format_names(missing, 3)}.'
        )
    return [os.path.abspath(x) for x in images.values() if x]


def _read_pairs(
    path: Path, pairs: Pairs, classes: YoloClasses | None = None
) -> Annotations:
    """Read ``pairs``, with ``classes`` or else the nearest class names."""
    if not any(pairs.values()):
        raise InputError(
            f'{path}: found {len(pairs)} images and no YOLO label file for '
            'any. Expected images/a.jpg with labels/a.txt, or both in one '
            'directory.'
        )
    # Names may be in the parent, or two levels up from train/images.
    parts = Path(os.path.abspath(path)).parts
    depth = len(parts) - (2 if _PAIRED_DIRS & {*parts[-2:]} else 1)

    @cache
    def get_classes(label_dir: str, image_dir: str) -> YoloClasses:
        parents = [x for x in Path(label_dir).parents if len(x.parts) >= depth]
        nearest = [Path(label_dir), Path(image_dir), *parents]
        if result := classes or find_classes(nearest):
            return result
        raise InputError(
            f'{path} has YOLO labels, but no data.yaml, classes.txt or '
            'obj.names with their class names.'
        )

    root = os.path.commonpath([os.path.dirname(x) for x in pairs])
    ids = {x: Path(x).relative_to(root).as_posix() for x in pairs}
    counts = Counter(os.path.splitext(x)[0] for x in ids.values())
    images, name_files = [], {}
    for image, label in pairs.items():
        width, height, _ = read_image_header(image)
        boxes = []
        if label:
            own = get_classes(os.path.dirname(label), os.path.dirname(image))
            name_files[own.path] = own.names
            boxes = read_boxes(label, own, (width, height))
        stem = os.path.splitext(ids[image])[0]
        id_ = stem if counts[stem] == 1 else ids[image]
        images.append(ImageRecord(id_, image, width, height, boxes))
    if count := sum(not label for label in pairs.values()):
        warn_input(
            f'{path}: {count} images have no label file, and count as '
            'background.'
        )
    files = [*name_files, *filter(None, pairs.values())]
    names = [name for x in name_files.values() for name in x.values()]
    labels = Annotations.from_images(str(path), 'yolo', images, files, names)
    first, *others = name_files.values()
    if all(x == first for x in others):
        labels.categories = {str(index): x for index, x in first.items()}
    # In Ultralytics' results, the image 007.jpg has the id 7.
    stems = [str(x.id) for x in images]
    labels.id_aliases = {str(int(x)): x for x in stems if x.isdecimal()}
    return labels
