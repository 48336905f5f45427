"""PASCAL VOC XML."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from ..structures.scenario import normalize_name
from ..utils.errors import InputError, format_names
from ..utils.files import read_lines, wrap_read_errors
from .geometry import rotate_box
from .image_paths import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from .image_paths import get_stem, is_image, list_directory
from .records import (
    Annotations,
    Box,
    ImageRecord,
    parse_dimension,
    parse_flag,
    parse_rotation,
)
from .xml_files import get_child_texts, parse_xml

_IMAGE_DIRS = 'JPEGImages', 'images'
_MAX_XML_MIB = 16


def read_voc_files(
    root: Path, files: Sequence[str], image_dir: Path | None = None
) -> Annotations:
    """Read the XML ``files``, which are at any depth under ``root``.

    Where an image has several, the one under ``Annotations`` is used.
    """
    xml_dir = find_xml_dir(root) or root
    prefix = os.path.join(xml_dir, '')
    sources: dict[str, tuple[str, Path]] = {}
    for file in sorted(files, key=lambda x: not x.startswith(prefix)):
        base = xml_dir if file.startswith(prefix) else root
        id_ = Path(file).relative_to(base).with_suffix('').as_posix()
        sources[file if id_ in sources else id_] = file, base
    labels = _read_files(root, sources, image_dir)
    images: dict[str, tuple[ImageRecord, str]] = {}
    for image, file in zip(labels.images, labels.files):
        key = image.path if os.path.isfile(image.path) else file
        first, first_file = images.setdefault(key, (image, file))
        is_peer = first_file.startswith(prefix) == file.startswith(prefix)
        if is_peer and first.boxes != image.boxes:
            raise InputError(
                f'{first_file} and {file} give different labels for '
                f'{image.path}. Remove one, or name its directory alone.'
            )
    labels.images = [image for image, _ in images.values()]
    return labels


def read_image_set(
    path: Path, xml_dir: Path, image_dir: Path | None = None
) -> Annotations:
    """Read the files of ``xml_dir`` that the image set ``path`` lists."""
    with wrap_read_errors(path, 'a VOC image set'):
        ids = [line for _, line in read_lines(path)]
    if not ids:
        raise InputError(f'{path} lists no VOC XML files.')
    if repeated := [id_ for id_, n in Counter(ids).items() if n > 1]:
        raise InputError(
            f'{path} lists {format_names(repeated)} more than once.'
        )
    sources = {x: (os.path.join(xml_dir, f'{x}.xml'), xml_dir) for x in ids}
    return _read_files(path, sources, image_dir)


def find_xml_dir(root: Path) -> Path | None:
    """Return the ``Annotations`` directory of ``root``, if it has XML."""
    candidates = (root / 'Annotations', root / 'annotations')
    return next(
        (x for x in candidates if any(x.rglob('*.[xX][mM][lL]'))), None
    )


def _read_files(
    path: Path, sources: dict[str, tuple[str, Path]], image_dir: Path | None
) -> Annotations:
    """Read ``sources``: by image id, its file and that file's XML root."""
    list_images = cache(_list_images)

    @cache
    def get_listings(directory: str, base: Path) -> dict[Path, dict]:
        candidates = _list_image_dirs(Path(directory), base, image_dir)
        return {x: list_images(x) for x in candidates}

    images = []
    for id_, (file, base) in sources.items():
        with wrap_read_errors(file, 'VOC labels'):
            root = parse_xml(file, _MAX_XML_MIB)
            if root.tag != 'annotation':
                raise ValueError(
                    f'the top element is <{root.tag}>, not <annotation>'
                )
            fields = get_child_texts(root.find('size'))
            size = [
                parse_dimension(fields.get(x)) for x in ('width', 'height')
            ]
            boxes = [
                _read_object(x, size) for x in root.iterchildren('object')
            ]
        listings = get_listings(os.path.dirname(file), base)
        image_path = _find_image(file, root, listings)
        images.append(ImageRecord(id_, image_path, size[0], size[1], boxes))
    files = [file for file, _ in sources.values()]
    return Annotations.from_images(str(path), 'voc', images, files)


def _read_object(node: Any, size: Sequence[int]) -> Box:
    fields, bbox = get_child_texts(node), get_child_texts(node.find('bndbox'))
    name = normalize_name(fields.get('name', ''))
    if not name:
        raise ValueError('an object has no <name>')
    corners = []
    for tag in ('xmin', 'ymin', 'xmax', 'ymax'):
        if not bbox.get(tag):
            raise ValueError(f'a {name!r} has no <bndbox> with <{tag}>')
        corners.append(float(bbox[tag]) - 1)  # VOC counts pixels from 1
    difficult = parse_flag(fields.get('difficult'), '<difficult>')
    box = Box.from_corners(name, corners, difficult)
    if 'attributes' in fields:  # CVAT's
        for attribute in map(get_child_texts, node.find('attributes')):
            if attribute.get('name') == 'rotation':
                degrees = parse_rotation(attribute.get('value'))
                box = rotate_box(box, degrees, size)
    return box


def _list_image_dirs(
    directory: Path, base: Path, image_dir: Path | None
) -> list[Path]:
    """Return where to search for the images of ``directory``, in ``base``."""
    parts = Path(os.path.relpath(directory, base)).parts
    if image_dir:
        return [image_dir.joinpath(*parts[i:]) for i in range(len(parts) + 1)]
    candidates = [directory]
    # At each level, the images may mirror the XML files' subdirectories.
    for depth in reversed(range(len(parts) + 1)):
        parent = Path(os.path.abspath(base.joinpath(*parts[:depth]))).parent
        candidates += [parent.joinpath(x, *parts[depth:]) for x in _IMAGE_DIRS]
    candidates += [directory / x for x in _IMAGE_DIRS]
    if directory.name.lower() == 'annotations':
        candidates.append(directory.parent)
    return candidates


def _list_images(directory: Path) -> dict[str, list[str]]:
    """Return the image paths in ``directory``, grouped by stem."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    for path in filter(is_image, list_directory(directory)):
        by_stem[get_stem(path)].append(path)
    return by_stem


def _find_image(file: str, root: Any, listings: dict[Path, dict]) -> str:
    """Return the image of the XML ``file``, or its expected path."""
    stem = get_stem(file)
    paths = next((x[stem] for x in listings.values() if stem in x), None)
    if not paths:
        directories = [x for x in listings if listings[x]] or list(listings)
        return os.path.join(directories[0], f'{stem}.jpg')
    if len(paths) == 1:
        return paths[0]
    # <filename> only breaks ties: it goes stale when files are renamed.
    filename = PureWindowsPath(get_child_texts(root).get('filename', '')).name
    for path in paths:
        if os.path.basename(path) == filename:
            return path
    raise InputError(
        f'{file} could describe any of {format_names(paths)}, '
        'and its <filename> names none of them.'
    )
