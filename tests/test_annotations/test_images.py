"""Images that were resized or moved, or that mmdet cannot load."""

import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from helpers import build_voc_xml, write_image, write_voc_directory
from label_helpers import (
    build_coco,
    convert_boxes,
    convert_labels,
    get_mask_pixels,
    write_file,
)
from PIL import Image

from mmdet_cl import InputError
from mmdet_cl.annotations import preparation, read_annotations
from mmdet_cl.annotations.duplicates import remove_training_copies
from mmdet_cl.datasets import IncrementalDataset
from mmdet_cl.utils.errors import InputWarning

ANNOTATION = dict(bbox=[20, 30, 40, 20])
EXPECTED = {'a.jpg': [('nut', 20, 30, 40, 20)]}
RAMP = np.arange(8000).reshape(80, 100)


def write_mismatched(directory, stated_size, *bboxes):
    """Write a 100x80 image for each of ``bboxes``, (x1, y1, x2, y2)."""
    for i, bbox in enumerate(bboxes):
        write_image(directory / f'{i}.jpg')
        xml = build_voc_xml([('nut', *np.add(bbox, 1))], stated_size)
        write_file(directory / f'{i}.xml', xml)
    return directory


def load_sample(path, **options):
    pipeline = [dict(type='LoadImageFromFile', **options)]
    scenario = dict(steps=[['nut']])
    return IncrementalDataset(str(path), scenario=scenario, pipeline=pipeline)[
        0
    ]


@pytest.mark.parametrize(
    'size, bboxes, expected',
    [
        ((200, 160), [(8, 8, 40, 20), (0, 0, 180, 20)], (4, 4, 16, 6)),
        ((50, 40), [(8, 8, 40, 20)] * 10, (16, 16, 64, 24)),
        ((50, 40), [(8, 8, 40, 20), (0, 0, 90, 20)], (8, 8, 32, 12)),
        ((80, 100), [(8, 8, 40, 20)], (8, 8, 32, 12)),
    ],
    ids=['downscaled', 'upscaled', 'wrong size', 'swapped size'],
)
def test_other_images_decide_the_scale(tmp_path, size, bboxes, expected):
    boxes = convert_boxes(write_mismatched(tmp_path, size, *bboxes))
    assert boxes['0.jpg'] == [('nut', *expected)]


@pytest.mark.parametrize(
    'size, bbox, message',
    [
        ((200, 160), (8, 8, 40, 20), 'fit both'),
        ((200, 80), (8, 8, 180, 20), 'cropped, padded or stretched'),
    ],
)
def test_ambiguous_scale_raises(tmp_path, size, bbox, message):
    write_mismatched(tmp_path, size, bbox)
    for read in (convert_boxes, load_sample):
        with pytest.raises(InputError, match=rf'0\.jpg is 100x80.*{message}'):
            read(tmp_path)


def test_masks_are_scaled_with_the_boxes(tmp_path):
    write_image(tmp_path / 'a.jpg', (4, 2))
    # Column by column: the last four of 16, from row 4 to row 7.
    rle = dict(size=[8, 16], counts=[12 * 8 + 4, 4, 4, 4, 4, 4, 4, 4])
    masks = rle, [[0, 0, 16, 0, 8, 4]]
    data = build_coco([dict(segmentation=x) for x in masks], size=(16, 8))
    path = write_file(tmp_path / 'x.json', data)
    with pytest.warns(InputWarning, match='Scaled the boxes of 1 images'):
        bitmap, polygon = convert_labels(path)['annotations']
    assert bitmap['bbox'] == [3, 1, 1, 1]
    assert get_mask_pixels(bitmap) == [(3, 1)]
    assert polygon['segmentation'] == [[0, 0, 4, 0, 2, 1]]
    assert load_sample(path)['instances'][1]['mask'] == [[0, 0, 4, 0, 2, 1]]


def test_masks_follow_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6  # a quarter turn clockwise
    write_image(tmp_path / 'a.jpg', (10, 2), exif=exif)
    rle = dict(size=[2, 10], counts=[18, 1, 1])  # the top right pixel
    data = build_coco([dict(segmentation=rle)], size=(10, 2))
    write_file(tmp_path / 'x.json', data)
    (entry,) = convert_labels(tmp_path)['annotations']
    assert (entry['bbox'], get_mask_pixels(entry)) == ([1, 9, 1, 1], [(1, 9)])


@pytest.mark.parametrize(
    'name, pixels, message',
    [
        ('a.png', (RAMP // 2).astype(np.uint16), '0 to 3999.* 16 of 256'),
        ('a.png', np.dstack([RAMP // 8] * 3).astype(np.uint16), '0 to 999'),
        ('a.tif', (RAMP + 30000).astype(np.uint16), '30000 to 37999'),
        ('a.tif', RAMP.astype(np.float32), 'float32'),
        ('a.tif', np.dstack([RAMP] * 3).astype(np.float32), 'float32'),
    ],
)
def test_pixels_that_the_loader_would_discard(tmp_path, name, pixels, message):
    cv2.imwrite(tmp_path / name, pixels)
    write_file(tmp_path / 'x.json', build_coco([ANNOTATION], name))
    for read in (convert_boxes, load_sample):
        with pytest.raises(InputError, match=f'{name}: .*{message}'):
            read(tmp_path)


def test_usable_16_bit_images(tmp_path):
    write_file(tmp_path / 'x.json', build_coco([ANNOTATION], 'a.png'))
    cv2.imwrite(tmp_path / 'a.png', (RAMP * 8).astype(np.uint16))
    assert convert_boxes(tmp_path)['a.png'] == EXPECTED['a.jpg']
    cv2.imwrite(tmp_path / 'a.png', RAMP.astype(np.uint16))
    assert load_sample(tmp_path, color_type='unchanged')['img'].max() == 7999


@pytest.mark.parametrize('exif', [b'Exif\0\0?', b'Exif\0\0II*\0\xff\0\0\0'])
def test_damaged_exif(tmp_path, exif):
    write_image(tmp_path / 'a.jpg', exif=exif)
    write_file(tmp_path / 'x.json', build_coco([ANNOTATION]))
    assert convert_boxes(tmp_path) == EXPECTED
    assert load_sample(tmp_path)['img'].shape == (80, 100, 3)


def test_pixel_limit(tmp_path):
    content = bytearray(write_image(tmp_path / 'a.png').read_bytes())
    content[16:24] = struct.pack('>II', 20000, 10000)  # the size in IHDR
    content[29:33] = struct.pack('>I', zlib.crc32(content[12:29]))
    write_file(tmp_path / 'a.png', bytes(content))
    write_file(tmp_path / 'x.json', build_coco([ANNOTATION], 'a.png'))
    for read in (convert_boxes, load_sample):
        with pytest.raises(InputError, match=r'a\.png.*178 megapixels'):
            read(tmp_path)


@pytest.mark.parametrize(
    'file_name',
    [
        '/data/upload/12/a.jpg',
        '/data/upload/12/0f3a9c21-a.jpg',
        '/data/local-files/?d=day%201/a.jpg',
        'D:\\photos\\A.JPG',
    ],
)
def test_paths_of_another_machine(tmp_path, file_name):
    write_image(tmp_path / 'project/images/a.jpg')
    write_image(tmp_path / 'other/day 1/a.jpg')
    data = build_coco([ANNOTATION], file_name)
    path = write_file(tmp_path / 'project/result.json', data)
    assert convert_boxes(path) == EXPECTED
    (image,) = read_annotations(path, [tmp_path / 'other']).images
    assert image.path == str(tmp_path / 'other/day 1/a.jpg')


def test_different_paths_never_share_a_base_name_match(tmp_path):
    write_image(tmp_path / 'a.jpg')
    data = build_coco([ANNOTATION], 'left/a.jpg')
    data['images'].append(dict(id=2, file_name='right/a.jpg'))
    with pytest.raises(
        InputError, match="both 'left/a.jpg' and 'right/a.jpg'"
    ):
        read_annotations(write_file(tmp_path / 'x.json', data))


@pytest.mark.parametrize('name', ['a\\b', os.fsdecode(b'caf\xe9'), '[a] 50%'])
def test_directory_names_survive_the_coco_export(tmp_path, name):
    write_voc_directory(tmp_path / name, dict(a=[('nut', 21, 31, 61, 51)]))
    images = preparation.load_checked_images(read_annotations(tmp_path / name))
    path = preparation.write_coco(tmp_path / 'out', 'x', images, ['nut'])
    assert load_sample(path)['img_path'] == str(tmp_path / name / 'a.jpg')


def test_copies_of_training_images_are_removed(tmp_path):
    write_voc_directory(tmp_path, dict(a=[], b=[], c=[], d=[]))
    content = (tmp_path / 'a.jpg').read_bytes()
    for name in ('b.jpg', 'c.jpg'):
        write_file(tmp_path / name, content)
    write_file(tmp_path / 'd.jpg', content[:-1] + b'?')  # of the same size
    train, *val = read_annotations(tmp_path).images
    with pytest.warns(InputWarning, match='2 of the images in val'):
        assert remove_training_copies([train], val, 'val') == val[2:]
    with pytest.raises(InputError, match='All 2 validation images'):
        remove_training_copies([train], val[:2], 'val')
