"""Recognition of the label format of a file or directory."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..utils.errors import InputError, format_names
from ..utils.files import read_json, read_lines, wrap_read_errors
from .class_directories import read_class_directories
from .coco import is_coco, parse_coco
from .cvat import read_cvat
from .image_paths import get_stem, get_suffix, is_image, list_files
from .labelme import is_labelme, read_labelme
from .records import Annotations
from .voc import find_xml_dir, read_image_set, read_voc_files
from .xml_files import read_root_tag
from .yolo import has_val_split, list_label_files, read_yolo, read_yolo_yaml
from .yolo_config import YAML_SUFFIXES, find_yaml_files, is_names_file
from .yolo_lines import is_yolo_file

KNOWN_FORMATS = (
    'Known formats: COCO (a .json file), VOC (a directory of XML files, or '
    'ImageSets/Main/*.txt), YOLO (data.yaml, or .txt labels with '
    'classes.txt), labelme (a directory of .json files), CVAT for images '
    '(annotations.xml), and a directory of images for each class.'
)
_MAX_LABELME_PROBES = 5
_MAX_PROBE_BYTES = 2**26


def read_source(path: Path, image_dir: Path | None, split: str) -> Annotations:
    """Read the file or directory ``path``, in whichever format it has."""
    if not path.exists():
        raise InputError(f'{path}: no such label file or directory.')
    if yaml_file := _find_yaml_file(path):
        labels = read_yolo_yaml(yaml_file, image_dir, split)
    elif path.is_dir():
        labels = _read_directory(path, image_dir)
    else:
        labels = _read_file(path, image_dir)
    labels.source = str(path)
    return labels


def find_val_source(path: str | Path) -> str | None:
    """Return ``path`` if it declares a val split besides its train split.

    That split is read by passing ``split='val'`` to ``read_annotations``.
    """
    yaml_file = _find_yaml_file(Path(path))
    return str(path) if yaml_file and has_val_split(yaml_file) else None


def _find_yaml_file(path: Path) -> Path | None:
    if not path.is_dir():
        return path if get_suffix(path) in YAML_SUFFIXES else None
    files = find_yaml_files(path)
    # A VOC dataset may hold the files of a conversion to YOLO.
    if not files or find_xml_dir(path) or any(path.glob('[!.]*.xml')):
        return None
    if len(files) > 1:
        raise InputError(f'{path} has {format_names(files)}. Name one.')
    return Path(files[0])


def _read_file(path: Path, image_dir: Path | None) -> Annotations:
    suffix = get_suffix(path)
    if suffix == '.json':
        with wrap_read_errors(path, 'JSON labels'):
            data = read_json(path)
        if is_labelme(data):
            return read_labelme(path.parent, [str(path)], image_dir)
        if is_coco(data):
            return parse_coco(data, path, image_dir)
    elif suffix == '.xml':
        if (tag := read_root_tag(path)) == 'annotations':
            return read_cvat(path, image_dir)
        if tag in ('annotation', None):
            return read_voc_files(path.parent, [str(path)], image_dir)
    elif is_names_file(path) or suffix == '.data':  # Darknet's obj.data
        return read_yolo(path.parent, image_dir)
    elif suffix in ('.txt', ''):
        with wrap_read_errors(path, 'a list of images'):
            _, line = next(read_lines(path), (0, ''))
        parents = path.absolute().parents[:3]
        xml_dir = next(filter(None, map(find_xml_dir, parents)), None)
        if xml_dir and (
            not is_image(line) or os.path.isfile(xml_dir / f'{line}.xml')
        ):
            return read_image_set(path, xml_dir, image_dir)
        if is_image(line):
            return read_yolo(path, image_dir)
        raise InputError(
            f'{path} lists no image files, and there is no Annotations '
            f'directory of XML files above it. {KNOWN_FORMATS}'
        )
    raise InputError(f'{path} is in an unknown format. {KNOWN_FORMATS}')


def _read_directory(path: Path, image_dir: Path | None) -> Annotations:
    """Prefer one file per image: a single file is usually their export."""
    files = [str(Path(x)) for x in list_files(path)]
    stems = {get_stem(x) for x in files if is_image(x)}
    xml_files, json_files = (
        [x for x in files if get_suffix(x) == suffix]
        for suffix in ('.xml', '.json')
    )
    # Several files named like images are VOC's, and are opened only once.
    voc_stems = stems if len(xml_files) > 1 else set()
    tags = {
        x: 'annotation' if get_stem(x) in voc_stems else read_root_tag(x)
        for x in xml_files
    }
    voc_files = [x for x in tags if tags[x] in ('annotation', None)]
    text_files = list_label_files(path)
    # Those named like an image first, and the smallest of the others.
    probes = sorted(
        filter(os.path.isfile, json_files),
        key=lambda x: (get_stem(x) not in stems, os.path.getsize(x)),
    )
    if voc_files:
        labels = read_voc_files(path, voc_files, image_dir)
    elif any(map(_is_labelme_file, probes[:_MAX_LABELME_PROBES])):
        labels = read_labelme(path, json_files, image_dir)
    elif any(map(is_yolo_file, text_files)):
        labels = read_yolo(path, image_dir)
    elif parts := [
        read_cvat(Path(x), image_dir) for x in tags if tags[x] == 'annotations'
    ] or _read_coco_files(path, json_files, image_dir):
        return _concatenate(path, parts)
    elif directories := read_class_directories(path):
        return directories
    else:
        others = [os.path.relpath(x, path) for x in files if not is_image(x)]
        found = f' It has {format_names(others, 3)}.' if others else ''
        raise InputError(
            f'{path} has no labels in a known format.{found} {KNOWN_FORMATS}'
        )
    unread = {*xml_files, *json_files, *text_files} - {*labels.files}
    _check_unread_files(labels, stems, unread)
    return labels


def _is_labelme_file(path: str) -> bool:
    try:
        is_small = os.path.getsize(path) <= _MAX_PROBE_BYTES
        return is_small and is_labelme(read_json(Path(path)))
    except (OSError, ValueError, RecursionError):
        return False


def _check_unread_files(
    labels: Annotations, image_stems: set[str], unread: Iterable[str]
) -> None:
    """Raise if ``unread`` has another format's labels for further images."""
    stems = image_stems - {get_stem(x) for x in labels.files}
    if files := [
        x
        for x in sorted(unread)
        if get_stem(x) in stems and (is_yolo_file(x) or _is_labelme_file(x))
    ]:
        raise InputError(
            f'{labels.source} has {labels.format} labels, but {len(files)} '
            f'images are labelled only in another format: '
            f'{format_names(files, 3)}. Use one format in a directory.'
        )


def _read_coco_files(
    root: Path, files: Sequence[str], image_dir: Path | None
) -> list[Annotations]:
    """Read the COCO datasets among ``files``, at most one per directory."""
    parts: dict[Path, Annotations] = {}
    for path in map(Path, files):
        with wrap_read_errors(path, 'JSON labels'):
            data = read_json(path)
        if is_coco(data):
            if other := parts.get(path.parent):
                raise InputError(
                    f'{root} has several COCO files, such as {other.source} '
                    f'and {path}. Name one.'
                )
            parts[path.parent] = parse_coco(data, path, image_dir)
    return list(parts.values())


def _concatenate(root: Path, parts: Sequence[Annotations]) -> Annotations:
    if len(parts) == 1:
        return parts[0]
    # Image ids are local to a file.
    images = [
        image._replace(id=f'{os.path.relpath(part.source, root)}/{image.id}')
        for part in parts
        for image in part.images
    ]
    files = [part.source for part in parts]
    classes = [name for part in parts for name in part.classes]
    labels = Annotations.from_images(
        str(root), parts[0].format, images, files, classes
    )
    labels.num_empty = sum(part.num_empty for part in parts)
    labels.skipped_shapes = [x for part in parts for x in part.skipped_shapes]
    return labels
