"""One entry point for every label format."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..structures.scenario import normalize_name
from ..utils.errors import InputError
from .formats import read_source
from .records import Annotations, ImageRecord
from .repairs import repair_labels

PathLike = str | Path


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection, which slows the reading of many labels."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@pause_gc()
def read_annotations(
    paths: PathLike | Sequence[PathLike],
    image_dirs: Sequence[PathLike | None] | None = None,
    rename: Mapping[str, str] | None = None,
    split: str = 'train',
) -> Annotations:
    """Read one or more label sources as a single dataset.

    Args:
        paths: Files or directories, in the formats of docs/labels.md.
        image_dirs: The image directory of each path, or None to infer it.
        rename: A mapping from class names in the files to new names.
        split: ``'train'`` or ``'val'``: what to read of a ``data.yaml``.
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    if not paths:
        raise InputError('No label file was given.')
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise InputError(f'A label file is given twice in {list(paths)}.')
    image_dirs = image_dirs or [None] * len(paths)
    parts = [
        repair_labels(read_source(Path(path), Path(x) if x else None, split))
        for path, x in zip(paths, image_dirs, strict=True)
    ]
    source = ', '.join(part.source for part in parts)
    formats = {part.format for part in parts} - {'directories'}
    if len(formats) > 1 and 'voc' in formats:
        raise InputError(
            f'{source}: VOC labels are scored by other rules, and cannot be '
            'mixed with other formats. Use `mmdet-cl convert` on them.'
        )
    original_classes = frozenset().union(*(part.classes for part in parts))
    images = [image for part in parts for image in part.images]
    names = {
        normalize_name(a): normalize_name(b) for a, b in (rename or {}).items()
    }
    for image in images if names else ():
        image.boxes[:] = [
            box._replace(name=names.get(box.name, box.name))
            for box in image.boxes
        ]
    classes = {names.get(name, name) for name in original_classes}
    _check_case(classes, images, source)
    return Annotations(
        source=source,
        format=min(formats, default='directories'),
        images=images,
        classes=sorted(classes, key=str.casefold),
        # Ids are local to a file.
        categories=parts[0].categories if len(parts) == 1 else {},
        id_aliases=parts[0].id_aliases if len(parts) == 1 else {},
        num_empty=sum(part.num_empty for part in parts),
        original_classes=original_classes,
        files=[file for part in parts for file in part.files],
    )


def _check_case(
    classes: Iterable[str], images: Sequence[ImageRecord], source: str
) -> None:
    """Raise for all of ``classes`` that differ only in case."""
    spellings = defaultdict(list)
    for name in sorted(classes):
        spellings[name.casefold()].append(name)
    if clashes := [
        f'the classes {" and ".join(map(repr, names))} differ only in case'
        f'{_locate_rarest(images, names)}'
        for names in spellings.values()
        if len(names) > 1
    ]:
        raise InputError(
            f'{source}: {"; ".join(clashes)}. Use one spelling, or pass '
            '--rename.'
        )


def _locate_rarest(images: Sequence[ImageRecord], names: Sequence[str]) -> str:
    """Return a hint with an image that has the least frequent of ``names``."""
    paths = {
        name: [x.path for x in images if any(b.name == name for b in x.boxes)]
        for name in names
    }
    name, matches = min(paths.items(), key=lambda item: len(item[1]))
    return f' ({name!r} is in the labels of {matches[0]})' if matches else ''
