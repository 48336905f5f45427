"""Writers of label formats, and a reader of what ``convert`` makes of them."""

import json
import tempfile
from pathlib import Path

import numpy as np
from pycocotools import mask as mask_utils

from mmdet_cl.apis import convert


def write_file(path, content):
    """Write ``content``, which is bytes, text or JSON data."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if type(content) is str else content)
    return path


def convert_labels(data, **options):
    """Return the COCO dataset that ``convert`` writes."""
    with tempfile.TemporaryDirectory() as directory:
        path = convert(data, Path(directory, 'out.json'), **options)
        return json.loads(path.read_text())


def convert_boxes(data, **options):
    """Return rows of (class, x, y, w, h) by image base name, to 0.01 pixel."""
    dataset = convert_labels(data, **options)
    names = {x['id']: x['name'] for x in dataset['categories']}
    files = {x['id']: Path(x['file_name']).name for x in dataset['images']}
    boxes = {name: [] for name in files.values()}
    assert len(boxes) == len(files)
    for entry in dataset['annotations']:
        bbox = [round(x, 2) for x in entry['bbox']]
        row = names[entry['category_id']], *bbox
        boxes[files[entry['image_id']]].append(row)
    return boxes


def build_coco(annotations, file_name='a.jpg', size=(100, 80)):
    """Return a dataset of one image, whose ``annotations`` are all nuts."""
    return dict(
        images=[
            dict(id=1, file_name=file_name, width=size[0], height=size[1])
        ],
        categories=[dict(id=1, name='nut')],
        annotations=[dict(image_id=1, category_id=1) | x for x in annotations],
    )


def build_labelme(shapes, image_path='a.jpg', size=(100, 80)):
    return dict(
        shapes=shapes,
        imagePath=image_path,
        imageData=None,
        imageWidth=size[0],
        imageHeight=size[1],
    )


def build_cvat(shapes, name='a.jpg', size=(100, 80)):
    return (
        f'<annotations><version>1.1</version><image id="0" name="{name}" '
        f'width="{size[0]}" height="{size[1]}">{shapes}</image></annotations>'
    )


def get_mask_pixels(entry):
    """Return the sorted (x, y) of the pixels in an annotation's RLE."""
    rows, columns = np.nonzero(mask_utils.decode(entry['segmentation']))
    return sorted(zip(columns.tolist(), rows.tolist()))
