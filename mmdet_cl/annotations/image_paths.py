"""Listing of files, and lookup of the images that labels name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from ..utils.errors import InputError, format_names

IMAGE_SUFFIXES = {'.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp'}
SPLIT_NAMES = {'train', 'val', 'valid', 'test'}
_UPLOAD_PREFIX = re.compile('^[0-9a-f]{8}(-|__)')  # added by Label Studio


def list_files(directory: str | Path) -> list[str]:
    """Return the non-hidden files under ``directory``, recursively."""
    paths, visited = [], set()
    for root, subdirs, files in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(root)) in visited:  # symlink cycle
            subdirs.clear()
            continue
        visited.add(real_path)
        subdirs[:] = sorted(x for x in subdirs if not x.startswith('.'))
        paths += [os.path.join(root, x) for x in files if x[0] != '.']
    return sorted(paths)


def list_directory(directory: str | Path) -> list[str]:
    """Return the non-hidden paths directly in ``directory``, if it exists."""
    names = os.listdir(directory) if os.path.isdir(directory) else ()
    return [os.path.join(directory, x) for x in sorted(names) if x[0] != '.']


def get_suffix(path: str | Path) -> str:
    """Return the suffix of ``path`` in lower case, with its dot."""
    return os.path.splitext(path)[1].lower()


def get_stem(path: str | Path) -> str:
    """Return the base name of ``path`` without its suffix."""
    return os.path.splitext(os.path.basename(path))[0]


def is_image(path: str) -> bool:
    """Return whether ``path`` has an image suffix."""
    return get_suffix(path) in IMAGE_SUFFIXES


def fold_name(name: str) -> str:
    """Return ``name`` as Windows and macOS compare file names."""
    return unicodedata.normalize('NFC', name).casefold()


class ImageLocator:
    """Finds images by the paths that they had on the labeller's machine.

    Args:
        directories: The directories to search, in order of precedence.
        recursive: Whether to search their subdirectories by base name too.
    """

    def __init__(
        self, directories: Sequence[str | Path], recursive: bool = False
    ) -> None:
        self.directories = [str(x) for x in directories if os.path.isdir(x)]
        self.directories = self.directories or [str(directories[0])]
        self.recursive = recursive
        self._index_images = cache(_index_images)
        self._claims: dict[str, tuple[str, bool]] = {}

    def locate(self, name: str) -> str:
        """Return the path of ``name``, or its expected path if missing."""
        path = os.path.join(self.directories[0], name)
        is_exact = os.path.isfile(path)
        name = name.replace('\\', '/')  # as saved on Windows
        if not is_exact:
            if not (match := self._search(name)):
                return os.path.join(self.directories[0], name)
            path = match
        other, was_exact = self._claims.setdefault(path, (name, is_exact))
        if not (is_exact and was_exact or _is_same_name(name, other)):
            raise InputError(
                f'The labels name both {other!r} and {name!r}, but only '
                f'{path} matches them. Restore their directories.'
            )
        return path

    def _search(self, name: str) -> str | None:
        # Label Studio writes URLs, such as /data/local-files/?d=a%20b.jpg.
        decoded = unquote(name).replace('\\', '/').replace('?d=', '/')
        *parents, base_name = decoded.split('/')
        original = '/'.join([*parents, _UPLOAD_PREFIX.sub('', base_name)])
        for variant in dict.fromkeys([name, decoded, original]):
            *parents, base_name = variant.split('/')
            locations = [
                (os.path.join(directory, '/'.join(parents[start:])), False)
                for start in range(len(parents) + 1)
                for directory in self.directories
            ]
            if self.recursive:
                locations += [(x, True) for x in self.directories]
            for location in locations:
                paths = self._index_images(*location).get(fold_name(base_name))
                if not paths:
                    continue
                exact = [x for x in paths if os.path.basename(x) == base_name]
                if len(exact or paths) > 1:
                    raise InputError(
                        f'The image {name!r} could be any of '
                        f'{format_names(paths, 3)}.'
                    )
                return (exact or paths)[0]
        return None


def _is_same_name(first: str, second: str) -> bool:
    """Return whether one path is the other with more parent directories."""
    parts = (Path(fold_name(x)).parts[::-1] for x in (first, second))
    return all(a == b for a, b in zip(*parts))


def _index_images(directory: str, recursive: bool) -> dict[str, list[str]]:
    """Return the images of ``directory`` by base name, and by stem."""
    index = defaultdict(list)
    paths = list_files(directory) if recursive else list_directory(directory)
    for path in paths:
        index[fold_name(os.path.basename(path))].append(path)
        if is_image(path):  # CVAT names video frames without a suffix
            index[fold_name(get_stem(path))].append(path)
    return index
