"""Labels from annotation tools load like a canonical file."""

import json

import mmcv
import numpy as np
import pytest
from helpers import build_voc_xml, write_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmdet_cl import InputError
from mmdet_cl.annotations import (
    Box,
    ImageRecord,
    preparation,
    read_annotations,
)
from mmdet_cl.datasets import IncrementalDataset
from mmdet_cl.utils.errors import InputWarning

NAME = 'червона кров'
CANONICAL_XML = build_voc_xml([(NAME, 11, 21, 13, 23)])
EXPECTED = dict(
    width=100,
    height=80,
    instances=[dict(bbox=[10, 20, 12, 22], bbox_label=0, ignore_flag=0)],
)


def load_sample(path, name=NAME):
    dataset = IncrementalDataset(
        str(path),
        scenario=dict(steps=[[name]]),
        pipeline=[dict(type='LoadImageFromFile')],
    )
    (item,) = (dataset[i] for i in range(len(dataset)))
    assert item['img'].shape == (item['height'], item['width'], 3)
    return {key: item[key] for key in EXPECTED}


def write_sample(
    directory, xml=CANONICAL_XML, image='a.jpg', labels='a.xml', **options
):
    write_image(directory / image, **options)
    (directory / labels).parent.mkdir(parents=True, exist_ok=True)
    (directory / labels).write_bytes(
        xml.encode() if isinstance(xml, str) else xml
    )
    return directory


def encode_with_declaration(encoding):
    return (
        f'<?xml version="1.0" encoding="{encoding}"?>{CANONICAL_XML}'.encode(
            encoding
        )
    )


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


XML_VARIANTS = {
    'floats': CANONICAL_XML.replace('11<', '11.0<').replace('100<', '100.0<'),
    'size zero': build_voc_xml([(NAME, 11, 21, 13, 23)], (0, 0)),
    'size wrong': build_voc_xml([(NAME, 11, 21, 13, 23)], (5, 500)),
    'size absent': build_voc_xml([(NAME, 11, 21, 13, 23)], None),
    'size in words': build_voc_xml([(NAME, 11, 21, 13, 23)], ('None', '')),
    'difficult empty': build_voc_xml([(NAME, 11, 21, 13, 23, '')]),
    'corners swapped': build_voc_xml([(NAME, 13, 23, 11, 21)]),
    'no-break space': CANONICAL_XML.replace(' ', '\xa0'),
    'padded': CANONICAL_XML.replace(NAME, f'\n\t {NAME} \n'),
    'a comment': CANONICAL_XML.replace('<name>', '<!-- x --><name><!-- y -->'),
    'a part': CANONICAL_XML.replace(
        '<name>', '<part><name>hand</name></part><name>'
    ),
    'a doctype': f'<!DOCTYPE annotation>{CANONICAL_XML}',
    'bom': CANONICAL_XML.encode('utf-8-sig'),
    'crlf': CANONICAL_XML.replace('><', '>\r\n<'),
    'utf-16': CANONICAL_XML.encode('utf-16'),
    'utf-16 declared': encode_with_declaration('utf-16'),
    'gb18030 declared': encode_with_declaration('gb18030'),
}


@pytest.mark.parametrize('xml', XML_VARIANTS.values(), ids=XML_VARIANTS)
def test_voc_variants(tmp_path, xml):
    assert load_sample(write_sample(tmp_path, xml)) == EXPECTED


@pytest.mark.parametrize(
    'options',
    [
        dict(image='a.JPG'),
        dict(image='a.jpeg', mode='L'),
        dict(image='a.png', mode='RGBA'),
        dict(image='a.jpg', size=(80, 100), exif=make_exif(6)),
        dict(image='a.png', size=(80, 100), exif=make_exif(8)),
        dict(image='JPEGImages/a.jpg', labels='Annotations/a.xml'),
        dict(image='JPEGImages/day 1/a.jpg', labels='Annotations/day 1/a.xml'),
        dict(image='images/a.png', labels='annotations/a.xml'),
        dict(image='a_jpg.rf.0f.jpg', labels='a_jpg.rf.0f.xml'),
    ],
    ids=lambda options: options['image'],
)
def test_voc_images_and_layouts(tmp_path, options):
    assert load_sample(write_sample(tmp_path, **options)) == EXPECTED


def test_boxes_are_clipped_to_the_actual_image_size(tmp_path):
    boxes = [(NAME, -5, 21, 130, 90), (NAME, 120, 5, 130, 9)]
    (instance,) = load_sample(
        write_sample(tmp_path, build_voc_xml(boxes, (50, 50)))
    )['instances']
    assert instance['bbox'] == [0, 20, 100, 80]
    with pytest.warns(InputWarning, match='1 boxes outside'):
        preparation.load_checked_images(read_annotations(tmp_path))


@pytest.mark.parametrize('orientation', [5, 6, 7, 8])
def test_unrotated_boxes_follow_exif_orientation(tmp_path, orientation):
    pixels = np.zeros((48, 96, 3), np.uint8)
    pixels[8:16, 64:88] = 255
    write_sample(tmp_path, build_voc_xml([(NAME, 65, 9, 89, 17)], (96, 48)))
    Image.fromarray(pixels).save(
        tmp_path / 'a.jpg', exif=make_exif(orientation)
    )
    ys, xs = np.nonzero(mmcv.imread(tmp_path / 'a.jpg')[..., 0] > 128)
    (instance,) = load_sample(tmp_path)['instances']
    assert instance['bbox'] == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def test_ambiguous_orientation_raises(tmp_path):
    with pytest.raises(InputError, match='a.jpg is displayed as 80x100'):
        load_sample(write_sample(tmp_path, exif=make_exif(6)))


@pytest.mark.parametrize(
    'xml, cause',
    [
        (
            f'<!DOCTYPE a [<!ENTITY b "c">]>{CANONICAL_XML}'.replace(
                NAME, '&b;'
            ),
            'entities',
        ),
        (CANONICAL_XML[:-20], 'cannot read VOC labels'),
        ('<annotations><image/></annotations>', "'name' is missing"),
        (
            '<annotation>' + '<a>' * 300 + '</a>' * 300 + '</annotation>',
            'depth',
        ),
        (CANONICAL_XML + ' ' * 2**24, 'limit of 16 MiB'),
    ],
    ids=['entity', 'truncated', 'cvat', 'deep', 'large'],
)
def test_bad_xml_names_the_file_and_cause(tmp_path, xml, cause):
    with pytest.raises(InputError, match=f'a.xml: .*{cause}'):
        read_annotations(write_sample(tmp_path, xml))


@pytest.mark.parametrize(
    'labels, image',
    [
        ('_annotations.coco.json', 'a.jpg'),
        ('annotations/instances_default.json', 'images/a.jpg'),
        ('annotations/instances_val2017.json', 'val2017/a.jpg'),
    ],
)
@pytest.mark.parametrize(
    'category, extra_categories',
    [
        (dict(id=0, name='Car'), []),
        (dict(id='90', name=' Car '), []),
        (
            dict(id=1, name='Car', supercategory='car'),
            [dict(id=0, name='car')],
        ),
    ],
)
def test_coco_variants(tmp_path, labels, image, category, extra_categories):
    data = dict(
        categories=[*extra_categories, category],
        images=[dict(id='x7', file_name='a.jpg')],
        annotations=[
            dict(
                image_id='x7', category_id=category['id'], bbox=[10, 20, 2, 2]
            )
        ],
    )
    write_sample(tmp_path, json.dumps(data), image, labels)
    assert read_annotations(tmp_path / labels).classes == ['Car']
    assert load_sample(tmp_path / labels, 'Car') == EXPECTED


def test_rename_resolves_a_case_conflict(tmp_path):
    write_sample(
        tmp_path, build_voc_xml([('Car', 1, 1, 9, 9), ('car', 2, 2, 9, 9)])
    )
    with pytest.raises(InputError, match='differ only in case.*a.jpg'):
        read_annotations(tmp_path)
    (image,) = read_annotations(tmp_path, rename={'Car': 'car'}).images
    assert [box.name for box in image.boxes] == ['car', 'car']


@given(
    st.lists(
        st.sets(st.sampled_from('abc'), max_size=1), min_size=8, max_size=40
    )
)
def test_split_keeps_every_class_in_train_and_val(groups):
    images = [
        ImageRecord(i, f'{i}.jpg', 9, 9, [Box(n, (0, 0, 1, 1)) for n in names])
        for i, names in enumerate(groups)
    ]
    train, val = preparation.split_train_val(images, 'abc')
    assert sorted(train + val) == images
    assert round(len(images) / 5) <= len(val) <= max(round(len(images) / 5), 3)
    for name in 'abc':
        train_count, val_count = (
            sum(name in groups[image.id] for image in part)
            for part in (train, val)
        )
        assert (bool(train_count), bool(val_count)) == (
            train_count + val_count > 0,
            train_count + val_count > 1,
        )


@pytest.mark.parametrize('name', ['images', 'JPEGImages', 'Annotations'])
def test_flat_directory_with_unrelated_files(tmp_path, name):
    directory = write_sample(tmp_path / name)
    for extra_file in (
        '.ipynb_checkpoints/a-checkpoint.xml',
        'annotations/a.json',
    ):
        (directory / extra_file).parent.mkdir()
        (directory / extra_file).write_text(CANONICAL_XML, 'utf-8')
    assert load_sample(directory) == EXPECTED


def test_unselected_box_disambiguates_orientation(tmp_path):
    xml = build_voc_xml([(NAME, 11, 21, 13, 23), ('other', 1, 1, 70, 99)])
    assert load_sample(write_sample(tmp_path, xml, exif=make_exif(6))) == dict(
        EXPECTED, width=80, height=100
    )


def test_roboflow_copies_are_in_the_same_split():
    images = [
        ImageRecord(0, f'{i}_jpg.rf.{j}.jpg', 9, 9, [Box('a', (0, 0, 1, 1))])
        for i, j in np.ndindex(10, 3)
    ]
    _, val = preparation.split_train_val(images, 'a')
    assert len(val) == 6 and len({image.path[0] for image in val}) == 2


def test_image_in_the_label_directory_takes_precedence(tmp_path):
    write_image(tmp_path / 'JPEGImages/a.jpg', (30, 30))
    assert load_sample(write_sample(tmp_path / 'new')) == EXPECTED
