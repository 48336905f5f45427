"""The shapes of labelme and CVAT, and COCO's optional fields."""

import base64
import io
import json
import math

import numpy as np
import pytest
from helpers import build_voc_xml, write_image
from hypothesis import given
from hypothesis import strategies as st
from label_helpers import (
    build_coco,
    build_cvat,
    build_labelme,
    convert_boxes,
    convert_labels,
    get_mask_pixels,
    write_file,
)
from PIL import Image

from mmdet_cl import InputError
from mmdet_cl.annotations import Box, read_annotations
from mmdet_cl.annotations.geometry import rotate_box
from mmdet_cl.datasets import IncrementalDataset
from mmdet_cl.utils.errors import InputWarning

EXPECTED = {'a.jpg': [('nut', 20, 30, 40, 20)]}
TRIANGLE = [20, 30, 60, 30, 40, 50]
CVAT_BOX = '<box label="nut" xtl="20" ytl="30" xbr="60" ybr="50"/>'
RECTANGLE = dict(
    label='nut', shape_type='rectangle', points=[[60, 30], [20, 50]]
)


@pytest.fixture
def write_labels(tmp_path):
    write_image(tmp_path / 'a.jpg')
    return lambda name, content: write_file(tmp_path / name, content).parent


@pytest.mark.parametrize(
    'shape, bbox',
    [
        (RECTANGLE, (20, 30, 40, 20)),
        (dict(points=[[20, 30], [60, 30], [40, 50]]), (20, 30, 40, 20)),
        (
            dict(shape_type='circle', points=[[50, 40], [53, 36]]),
            (45, 35, 10, 10),
        ),
    ],
)
@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16'])
def test_labelme_shapes(write_labels, shape, bbox, encoding):
    text = json.dumps(build_labelme([dict(shape, label=' nut ')]))
    directory = write_labels('a.JSON', text.encode(encoding))
    write_labels('._a.json', b'\0\5')
    write_labels('notes.json', [1])
    assert convert_boxes(directory) == {'a.jpg': [('nut', *bbox)]}


@pytest.mark.parametrize(
    'name, image_path',
    [
        ('json/x.json', '..\\a.jpg'),
        ('x.json', 'C:\\Users\\me\\A.JPG'),
        ('a.json', 'renamed.jpg'),
    ],
)
def test_labelme_image_paths(write_labels, name, image_path):
    directory = write_labels(name, build_labelme([RECTANGLE], image_path))
    assert convert_boxes(directory) == EXPECTED


def test_labelme_groups_and_lines(write_labels):
    parts = [[0, 0], [9, 0], [9, 9]], [[20, 20], [30, 20], [30, 40]]
    shapes = [dict(label='nut', points=x, group_id=0) for x in parts]
    shapes.append(dict(label='edge', shape_type='line', points=parts[0][:2]))
    with pytest.warns(InputWarning, match="skipped 1 shapes.*'line'"):
        dataset = convert_labels(write_labels('a.json', build_labelme(shapes)))
    (entry,) = dataset['annotations']
    assert entry['bbox'] == [0, 0, 30, 40]
    assert entry['segmentation'] == [sum(x, []) for x in parts]


@pytest.mark.parametrize('tool', ['cvat', 'labelme'])
def test_bitmap_masks(write_labels, tool):
    content = io.BytesIO()
    bitmap = np.array([[0, 1, 1], [1, 0, 0]], bool)
    Image.fromarray(bitmap).save(content, 'PNG')
    shape = dict(label='nut', shape_type='mask', points=[[7, 4], [9, 5]])
    shape['mask'] = base64.b64encode(content.getvalue()).decode()
    xml = '<mask label="nut" rle="1, 3, 2" left="7" top="4" width="3" height="2"/>'  # noqa: E501
    files = dict(
        cvat=('a.xml', build_cvat(xml)),
        labelme=('a.json', build_labelme([shape])),
    )
    (entry,) = convert_labels(write_labels(*files[tool]))['annotations']
    assert entry['bbox'] == [7, 4, 3, 2]
    assert get_mask_pixels(entry) == [(7, 5), (8, 4), (9, 4)]


@pytest.mark.parametrize(
    'shape',
    [
        CVAT_BOX,
        '<box label="nut" xtl="30" ytl="20" xbr="50" ybr="60" rotation="90"/>',
        '<polygon label="nut" points="20,30;60.0,30;40,50"/>',
        '<ellipse label="nut" cx="40" cy="40" rx="10" ry="20" rotation="90"/>',
    ],
)
def test_cvat_shapes(write_labels, shape):
    directory = write_labels('x.XML', build_cvat(shape).encode('utf-16'))
    assert convert_boxes(directory) == EXPECTED
    assert convert_boxes(directory / 'x.XML') == EXPECTED


def test_cvat_project_has_a_directory_for_each_subset(tmp_path):
    images = ''
    for subset, shapes in (('Train', CVAT_BOX), ('Test', '')):
        write_image(tmp_path / f'images/{subset}/frame_0.PNG')
        images += f'<image name="frame_0" subset="{subset}">{shapes}</image>'
    write_file(tmp_path / 'a.xml', f'<annotations>{images}</annotations>')
    assert {
        x.path: len(x.boxes) for x in read_annotations(tmp_path).images
    } == {
        str(tmp_path / 'images/Train/frame_0.PNG'): 1,
        str(tmp_path / 'images/Test/frame_0.PNG'): 0,
    }


@pytest.mark.parametrize(
    'fields',
    [
        dict(bbox=[30, 20, 20, 40], attributes=dict(rotation=-90)),
        dict(bbox=[20, 30, 40, 20], attributes=dict(rotation='left')),
        dict(bbox=[20, 30, 60, 50], bbox_mode=0),
        dict(bbox=[20, 30, 40, 20], bbox_mode='BoxMode.XYWH_ABS'),
        dict(bbox=[0.2, 0.375, 0.6, 0.625], bbox_mode=2),
        dict(bbox=[0.2, 0.375, 0.4, 0.25], bbox_mode=3),
        dict(bbox=[40, 40, 20, 40, 90], bbox_mode=4),
        dict(segmentation=[TRIANGLE]),
        dict(bbox=[20, 30, 40, 20], ignore=0, iscrowd='0', segmentation=[[]]),
    ],
)
def test_coco_fields(write_labels, fields):
    data = build_coco([fields, dict(bbox=[1, 1, 9, 9], ignore=True)])
    assert convert_boxes(write_labels('x.json', data)) == EXPECTED


def test_voc_rotation(write_labels):
    rotation = (
        '<attributes><attribute><name>rotation</name><value>45</value>'
        '</attribute></attributes></object>'
    )
    xml = build_voc_xml([('nut', 31, 31, 51, 51)])
    directory = write_labels('a.xml', xml.replace('</object>', rotation))
    # A square of side 20 about (40, 40), with a diagonal of 28.28.
    assert convert_boxes(directory) == {
        'a.jpg': [('nut', 25.86, 25.86, 28.28, 28.28)]
    }


@given(st.floats(-360, 360), st.integers(1, 40), st.integers(1, 40))
def test_rotated_size(degrees, width, height):
    box = Box('nut', (-width / 2, -height / 2, width / 2, height / 2))
    cos, sin = (abs(f(math.radians(degrees))) for f in (math.cos, math.sin))
    x, y = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    actual = rotate_box(box, degrees, (99, 99)).bbox
    assert actual == pytest.approx((-x, -y, x, y))


def test_rotation_is_clockwise():
    box = Box('nut', (0, 0, 10, 10), mask=[[0, 0, 10, 0, 5, 5]])
    assert rotate_box(box, 90, (99, 99)).mask == [[10, 0, 10, 10, 5, 5]]


def test_dataset_has_the_masks(write_labels):
    annotations = [dict(segmentation=TRIANGLE), dict(bbox=[1, 1, 9, 9])]
    directory = write_labels('x.json', build_coco(annotations))
    dataset = IncrementalDataset(
        str(directory), scenario=dict(steps=[['nut']])
    )
    masks = [x.get('mask') for x in dataset[0]['instances']]
    assert masks == [[TRIANGLE], None]


@pytest.mark.parametrize(
    'name, content, message',
    [
        ('a.json', build_labelme([dict(label='', points=[])]), 'class name'),
        ('a.json', build_labelme([dict(label='nut')]), "'points' is missing"),
        ('a.json', build_labelme([RECTANGLE | dict(shape_type='x')]), "'x'"),
        ('a.xml', '<annotations><track/></annotations>', 'CVAT for images'),
        ('a.xml', build_cvat(CVAT_BOX.replace('20', 'x')), "line 1: .*'x'"),
        ('a.xml', build_voc_xml([('nut', 0.2, 0.3, 0.6, 0.5)]), 'normalized'),
        ('a.json', build_coco([dict(bbox=[0.9, 0.9, 0.2, 1])]), 'normalized'),
        ('a.json', build_coco([dict(bbox=[1] * 4, bbox_mode=7)]), 'mode 7'),
        ('a.json', [dict(data={})], 'unknown format.*COCO.*YOLO.*labelme'),
        ('a.csv', 'filename,xmin', 'unknown format.*COCO.*YOLO.*labelme'),
    ],
)
def test_bad_input_names_the_cause(write_labels, name, content, message):
    with pytest.raises(InputError, match=f'{name}.*{message}'):
        read_annotations(write_labels(name, content) / name)
