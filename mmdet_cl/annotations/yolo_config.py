"""The class names and splits of YOLO labels: ``data.yaml`` and its kin."""

import os
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from ..utils.errors import InputError
from ..utils.files import check_size, read_lines, wrap_parse_errors
from .image_paths import SPLIT_NAMES, get_suffix, list_directory
from .records import parse_class_name

YAML_SUFFIXES = '.yaml', '.yml'
_NAMES_FILES = 'classes.txt', '_darknet.labels', 'labels.txt'
_SPLIT_KEYS = dict(train=['train'], val=['val', 'valid', 'validation'])
_MAX_YAML_MIB = 4
_NUMBERED_NAME = re.compile(r'(\d+)\s*[\s:,]\s*(.+)')


class YoloClasses(NamedTuple):
    """Class ``names`` by index, from the file ``path``.

    With ``has_keypoints``, the values after a line's box are keypoints.
    """

    path: str
    names: dict[int, str]
    has_keypoints: bool = False


def is_names_file(path: str | Path) -> bool:
    """Return whether ``path`` is named like a list of YOLO class names."""
    name = os.path.basename(path).lower()
    return name in _NAMES_FILES or name.endswith('.names')


def read_classes(path: str | Path) -> YoloClasses:
    """Read the class names of a YAML file, or of a file with one per line."""
    with wrap_parse_errors(path, 'YOLO class names'):
        if get_suffix(path) not in YAML_SUFFIXES:
            return YoloClasses(str(path), _read_names_file(Path(path)))
        data = _load_yaml(path)
        if not isinstance(entries := data['names'], list | dict):
            raise ValueError(f'`names` is {entries!r}, not a list or mapping')
        pairs = (
            entries.items() if type(entries) is dict else enumerate(entries)
        )
        names = {int(index): parse_class_name(x) for index, x in pairs}
        if int(data.get('nc') or len(names)) != len(names):
            raise ValueError(
                f'`nc` is {data["nc"]}, but there are {len(names)} `names`'
            )
        return YoloClasses(str(path), names, 'kpt_shape' in data)


def find_yaml_files(directory: str | Path) -> list[str]:
    """Return the YAML files in ``directory`` that describe a dataset."""
    paths = []
    for path in list_directory(directory):
        if get_suffix(path) in YAML_SUFFIXES:
            if Path(path).stem.lower() in ('data', 'dataset'):
                return [path]
            try:
                with wrap_parse_errors(path, 'YAML'):
                    paths += [path] if 'names' in _load_yaml(path) else []
            except InputError:
                continue  # another program's file
    return paths


def find_classes(directories: Iterable[str | Path]) -> YoloClasses | None:
    """Return the class names of the first of ``directories`` that has any."""
    for directory in directories:
        paths = find_yaml_files(directory) or list(
            filter(is_names_file, list_directory(directory))
        )
        if paths:
            first, *others = map(read_classes, paths)
            for other in others:
                if other.names != first.names:
                    raise InputError(
                        f'{first.path} and {other.path} list different class '
                        'names. Remove one.'
                    )
            return first
    return None


def read_split_entries(path: str | Path, split: str) -> list[PurePosixPath]:
    """Return the paths that the YAML file ``path`` gives for ``split``."""
    with wrap_parse_errors(path, 'a YOLO dataset'):
        data = _load_yaml(path)
        keys = [x for x in _SPLIT_KEYS[split] if x in data]
        value = data[keys[0]] if keys else []
        root = data.get('path', '').replace('\\', '/')
        return [
            PurePosixPath(root, entry.replace('\\', '/'))
            for entry in (value if isinstance(value, list) else [value])
        ]


def resolve_entry(entry: PurePosixPath, directory: Path) -> Path | None:
    """Return the existing path that ``entry``, in ``directory``, refers to.

    Leading components are dropped until it exists, since it is often that of
    another machine. A split's name is never dropped.
    """
    parts = [x for x in entry.parts if x not in ('/', '..')]
    candidates = [directory / entry, directory.absolute().parent / entry]
    if entry.parts[:1] == ('..',) and parts:
        # Roboflow writes ../train/images for train/images.
        candidates.insert(0, directory.joinpath(*parts))
    for start in range(len(parts)):
        candidates.append(directory.joinpath(*parts[start:]))
        if parts[start].lower() in SPLIT_NAMES:
            break
    return next((x for x in candidates if os.path.exists(x)), None)


def _load_yaml(path: str | Path) -> dict[str, Any]:
    """Return the non-empty fields of ``path``, with every scalar as text."""
    check_size(path, _MAX_YAML_MIB)
    try:
        # Other loaders turn the names no and 007 into False and 7.
        data = yaml.load(Path(path).read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(' '.join(str(error).split())) from None
    if not isinstance(data, dict):
        raise ValueError('expected a mapping with `names` and `train`')
    return {k: v for k, v in data.items() if v not in ('', 'null', '~')}


def _read_names_file(path: Path) -> dict[int, str]:
    lines = dict(read_lines(path))
    if len({b - a for a, b in pairwise(lines)}) > 1:
        blank = next(a + 1 for a, b in pairwise(lines) if b - a > 1)
        raise ValueError(
            f'line {blank} is blank, and may or may not count as a class. '
            'Remove it, or give it a name'
        )
    names = list(lines.values())
    matches = [x for x in map(_NUMBERED_NAME.fullmatch, names) if x]
    if [int(x[1]) for x in matches] == list(range(len(names))):
        names = [x[2] for x in matches]
    return dict(enumerate(map(parse_class_name, names)))
