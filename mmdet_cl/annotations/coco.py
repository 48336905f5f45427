"""COCO JSON."""

import math
from pathlib import Path
from typing import Any

from ..structures.scenario import normalize_name
from ..utils.files import read_json, wrap_parse_errors
from .geometry import get_mask_bounds, rotate_box
from .image_paths import ImageLocator
from .records import (
    Annotations,
    Box,
    ImageRecord,
    parse_dimension,
    parse_flag,
    parse_rotation,
)

# detectron2's BoxMode, by value.
_BOX_MODES = 'XYXY_ABS', 'XYWH_ABS', 'XYXY_REL', 'XYWH_REL', 'XYWHA_ABS'


def is_coco(data: Any) -> bool:
    """Return whether the parsed JSON ``data`` is meant as a COCO dataset."""
    return isinstance(data, dict) and bool({'images', 'annotations'} & {*data})


def read_coco(path: Path, image_dir: Path | None = None) -> Annotations:
    """Read the COCO file ``path``. ``image_dir`` is inferred by default."""
    with wrap_parse_errors(path, 'COCO labels'):
        return parse_coco(read_json(path), path, image_dir)


def parse_coco(
    data: Any, path: Path, image_dir: Path | None = None
) -> Annotations:
    """Convert ``data``, the parsed content of the COCO file ``path``."""
    with wrap_parse_errors(path, 'COCO labels'):
        category_entries = _index_by_id(data, 'categories')
        categories = {k: _parse_name(v) for k, v in category_entries.items()}
        locator = _create_locator(path, data['images'], image_dir)
        entries = _index_by_id(data, 'images')
        images = {
            id_: ImageRecord(
                _normalize_id(image['id']),
                locator.locate(image['file_name'].strip()),
                parse_dimension(image.get('width')),
                parse_dimension(image.get('height')),
                [],
            )
            for id_, image in entries.items()
        }
        used_ids = set()
        for entry in data['annotations']:
            name = look_up_id(categories, entry['category_id'], 'category_id')
            used_ids.add(entry['category_id'])
            image = look_up_id(images, entry['image_id'], 'image_id')
            box = _parse_annotation(entry, name, image)
            # mmdet skips these. A crowd is kept, for evaluation.
            if box.ignore or not parse_flag(entry.get('ignore'), 'ignore'):
                image.boxes.append(box)
        for id_, entry in entries.items():
            # Detic's key for image-level labels.
            if entry.get('pos_category_ids') and not images[id_].boxes:
                used_ids.update(ids := entry['pos_category_ids'])
                names = [look_up_id(categories, x, 'category_id') for x in ids]
                boxes = list(map(Box.from_image_label, names))
                images[id_] = images[id_]._replace(boxes=boxes, boxed=False)
    used_ids = {str(_normalize_id(x)) for x in used_ids}
    # Roboflow lists the supercategory as an unused category.
    parents = {
        normalize_name(str(category.get('supercategory')))
        for category in data['categories']
        if category.get('supercategory') != category['name']
    }
    classes = set(categories.values()) - parents
    classes.update(categories[x] for x in used_ids)
    if '0' in categories.keys() - used_ids and len({*categories.values()}) > 1:
        # Only detections that were numbered from 0 by mistake would use it.
        if (name := categories['0']) in parents or 'background' in name:
            del categories['0']
    labels = Annotations.from_images(
        str(path), 'coco', [*images.values()], [str(path)], classes
    )
    labels.categories = categories
    return labels


def _parse_annotation(entry: dict, name: str, image: ImageRecord) -> Box:
    mask = _parse_mask(entry.get('segmentation'))
    is_crowd = parse_flag(entry.get('iscrowd'), 'iscrowd')
    degrees = 0.0
    if mask and not entry.get('bbox'):
        bbox = get_mask_bounds(mask)
    elif entry.get('bbox_mode') is None:
        bbox = parse_bbox(entry['bbox'])
    else:
        bbox, degrees = _convert_box_mode(entry, image)
    if isinstance(attributes := entry.get('attributes'), dict):  # CVAT's
        degrees += parse_rotation(attributes.get('rotation'))
    box = Box(name, bbox, is_crowd, mask)
    if not degrees:
        return box
    size = image.width, image.height
    if mask and not _is_rectangle(mask, bbox):  # so it is rotated already
        return box._replace(bbox=get_mask_bounds(mask))
    return rotate_box(box, degrees, size)


def _is_rectangle(mask: list | dict, bbox: tuple) -> bool:
    """Return whether every point of ``mask`` is a corner of ``bbox``."""
    return isinstance(mask, list) and all(
        any(math.isclose(value, x, abs_tol=1) for x in bbox[index % 2 :: 2])
        for index, value in enumerate(mask[0])
    )


def _parse_mask(value: Any) -> list | dict | None:
    """Return the RLE or the valid polygons of a ``segmentation``, if any."""
    if not value or not isinstance(value, list | dict):
        return None
    if isinstance(value, dict):
        return value if {'size', 'counts'} <= value.keys() else None
    polygons = value if isinstance(value[0], list) else [value]
    return [x for x in polygons if len(x) >= 6 and len(x) % 2 == 0] or None


def _convert_box_mode(entry: dict, image: ImageRecord) -> tuple[tuple, float]:
    """Return the corners and clockwise degrees of a detectron2 box."""
    value, bbox = _normalize_id(entry['bbox_mode']), entry['bbox']
    mode = str(value).removeprefix('BoxMode.').upper()
    mode = {str(i): x for i, x in enumerate(_BOX_MODES)}.get(mode, mode)
    if mode not in _BOX_MODES:
        raise ValueError(f'the bbox_mode {value!r} is none of {_BOX_MODES}')
    if mode == 'XYWHA_ABS':
        x, y, w, h, degrees = map(float, bbox)
        return (x - w / 2, y - h / 2, x + w / 2, y + h / 2), -degrees
    x1, y1, x2, y2 = parse_bbox(bbox)
    if mode.startswith('XYXY'):
        x2, y2 = map(float, bbox[2:])
    if mode.endswith('ABS'):
        return (x1, y1, x2, y2), 0
    if min(w := image.width, h := image.height) <= 0:
        raise ValueError(f'{mode} needs the size of the image {image.id!r}')
    return (x1 * w, y1 * h, x2 * w, y2 * h), 0


def _create_locator(
    path: Path, images: list[dict], image_dir: Path | None
) -> ImageLocator:
    """Search ``image_dir``, or the directories that are conventional."""
    if image_dir:
        return ImageLocator([image_dir], recursive=True)
    # COCO and CVAT put annotations/instances_<split>.json beside the images.
    root, split = path.absolute().parent.parent, path.stem.split('_', 1)[-1]
    candidates = (
        path.parent,
        root / split,
        root / 'images' / split,
        path.parent / split,
        path.parent / 'images',
        root / 'images',
    )
    for directory in candidates if images else ():
        if (directory / images[0]['file_name'].replace('\\', '/')).is_file():
            return ImageLocator([directory])
    return ImageLocator(candidates)


def parse_bbox(bbox: list) -> tuple[float, float, float, float]:
    """Convert ``bbox`` from (x, y, w, h) to (x1, y1, x2, y2)."""
    if len(bbox) != 4:
        raise ValueError(f'the bbox {bbox} is not [x, y, w, h]')
    x, y, w, h = map(float, bbox)
    return x, y, x + w, y + h


def look_up_id(table: dict[str, Any], id_: Any, field: str) -> Any:
    """Return ``table[id_]`` for the JSON ``field``; 7, 7.0 and "7" match."""
    if (key := str(_normalize_id(id_))) not in table:
        raise ValueError(f'the labels define no {field} {id_!r}')
    return table[key]


def _index_by_id(data: dict, section: str) -> dict[str, dict]:
    table: dict[str, dict] = {}
    for entry in data[section]:
        key = str(_normalize_id(entry['id']))
        if table.setdefault(key, entry) is not entry:
            raise ValueError(f'two {section} have the id {entry["id"]!r}')
    return table


def _normalize_id(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def _parse_name(category: dict) -> str:
    if category['name'] is None or not str(category['name']).strip():
        raise ValueError(f'the category {category["id"]!r} has no name')
    return normalize_name(str(category['name']))
