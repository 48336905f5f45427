"""Validation, splitting and COCO export of the labels for ``add``."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from hashlib import sha256
from pathlib import Path

from ..utils.errors import InputError, format_names, warn_input
from ..utils.progress import show_progress
from ..utils.storage import compute_short_hash, write_bytes_atomically
from .class_checks import check_spelling as check_spelling
from .images import clip_to_images
from .records import Annotations, ImageRecord
from .selection import check_images

_VAL_FRACTION = 0.2
_MAX_VAL_IMAGES = 1000


def _get_class_names(image: ImageRecord) -> set[str]:
    return {box.name for box in image.boxes if not box.ignore}


def load_checked_images(annotations: Annotations) -> list[ImageRecord]:
    """Decode every image of ``annotations``, and return clipped records."""
    check_images(annotations, annotations.images)
    progress = show_progress(annotations.images, 'check images', delay=2)
    images = clip_to_images(progress, decode=True)
    num_boxes = sum(len(image.boxes) for image in annotations.images)
    if count := num_boxes - sum(len(image.boxes) for image in images):
        warn_input(
            f'{annotations.source}: skipped {count} boxes outside their image.'
        )
    # So that neither the files' order nor their format changes the result.
    return sorted(images, key=lambda image: Path(image.path).parts[::-1])


def find_new_classes(
    images: Sequence[ImageRecord], old: Sequence[str], source: str
) -> list[str]:
    """Return the new classes that have a non-ignored box, alphabetically.

    Args:
        images: The labelled images.
        old: The classes of the model.
        source: The label path, for messages.
    """
    counts = Counter(
        box.name for image in images for box in image.boxes if not box.ignore
    )
    new = sorted(counts.keys() - set(old), key=str.casefold)
    if not new:
        raise InputError(
            f'{source} labels no class that is new to the model. It labels '
            f'{format_names(sorted(counts)) or "no objects"}, and the model '
            f'knows {format_names(old)}.'
        )
    for name in new:
        frequent_classes = [x for x in new if counts[x] >= 5 * counts[name]]
        for other in get_close_matches(
            name, [*old, *frequent_classes], 1, 0.85
        ):
            warn_input(
                f'{source}: {name!r} ({counts[name]} boxes) is added as a '
                f'separate class. If it is a typo for {other!r}, use --rename.'
            )
    return new


def split_train_val(
    images: Sequence[ImageRecord], new: Sequence[str]
) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Split ``images`` deterministically, with a fifth for validation.

    Each ``new`` class stays in training, and is in both if it has two images.
    """
    groups = defaultdict(list)
    for i, image in enumerate(images):
        # Roboflow names its augmented copies of a photo <photo>.rf.<hash>.
        groups[Path(image.path).stem.partition('.rf.')[0]].append(i)
    image_classes = [_get_class_names(image) & set(new) for image in images]
    names = {
        key: {x for i in group for x in image_classes[i]}
        for key, group in groups.items()
    }
    train_counts = Counter(name for group in names.values() for name in group)
    order = sorted(groups, key=lambda x: sha256(os.fsencode(x)).digest())
    val_size = min(round(_VAL_FRACTION * len(images)), _MAX_VAL_IMAGES)
    val_indices: set[int] = set()
    uncovered = set(new)
    for is_stratified in (True, False):
        for key in order:
            if groups[key][0] in val_indices:
                continue
            is_below_size = len(val_indices) < val_size
            should_select = (
                names[key] & uncovered if is_stratified else is_below_size
            )
            if should_select and all(train_counts[x] > 1 for x in names[key]):
                val_indices.update(groups[key])
                train_counts.subtract(names[key])
                uncovered -= names[key]
    if not val_indices:
        raise InputError(
            f'{len(images)} images are too few to hold any back for testing. '
            'Label more, or give others as --val.'
        )
    train = [image for i, image in enumerate(images) if i not in val_indices]
    return train, [images[i] for i in sorted(val_indices)]


def write_coco(
    out_dir: Path,
    name: str,
    images: Sequence[ImageRecord],
    classes: Sequence[str],
) -> Path:
    """Write a COCO file that stock mmdet can read, and return its path.

    Args:
        out_dir: The output directory.
        name: The file name's prefix. A content hash follows it.
        images: The images to list.
        classes: The categories. Boxes of other classes are skipped.
    """
    content = json.dumps(build_coco(images, classes)).encode()
    path = out_dir / f'{name}-{compute_short_hash(content)}.json'
    write_bytes_atomically(path, content)
    return path


def build_coco(images: Sequence[ImageRecord], classes: Sequence[str]) -> dict:
    """Return the COCO dataset of :func:`write_coco`, with absolute paths."""
    ids = {name: i for i, name in enumerate(classes, 1)}
    boxes = [
        dict(
            image_id=i,
            category_id=ids[name],
            bbox=[x1, y1, x2 - x1, y2 - y1],
            area=(x2 - x1) * (y2 - y1),
            iscrowd=int(ignore),
            **(dict(segmentation=mask) if mask else {}),
        )
        for i, image in enumerate(images, 1)
        for name, (x1, y1, x2, y2), ignore, mask in image.boxes
        if name in ids and image.boxed
    ]
    entries = []
    for i, image in enumerate(images, 1):
        entry: dict = dict(id=i, file_name=os.path.abspath(image.path))
        entry.update(width=image.width, height=image.height)
        if not image.boxed:
            names = _get_class_names(image) & ids.keys()
            entry['pos_category_ids'] = sorted(ids[x] for x in names)
        entries.append(entry)
    return dict(
        info={},
        categories=[dict(id=i, name=name) for name, i in ids.items()],
        images=entries,
        annotations=[dict(box, id=i) for i, box in enumerate(boxes, 1)],
    )
