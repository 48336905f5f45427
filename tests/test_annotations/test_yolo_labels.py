"""YOLO text labels, in the layouts of Ultralytics, Roboflow and others."""

import pytest
from helpers import build_voc_xml, write_image
from label_helpers import convert_boxes, convert_labels, write_file
from PIL import Image

from mmdet_cl import InputError
from mmdet_cl.annotations import find_val_source, read_annotations
from mmdet_cl.apis import score, split
from mmdet_cl.config.datasets import get_image_dirs
from mmdet_cl.datasets import IncrementalDataset
from mmdet_cl.evaluation import IncrementalMetric
from mmdet_cl.utils.errors import InputWarning

LINE = '1 0.3 0.5 0.2 0.25\n'  # in an image of 100x80
BOX = ('nut', 20, 30, 20, 20)
NAMES = 'names: [bolt, nut]\n'


def write_sample(
    root, line=LINE, image='a.jpg', label='a.txt', names='classes.txt'
):
    write_image(root / image)
    write_file(root / label, line)
    if names:
        write_file(root / names, 'bolt\nnut\n')
    return root


@pytest.fixture
def splits(tmp_path):
    write_sample(
        tmp_path, LINE, 'train/images/a.jpg', 'train/labels/a.txt', ''
    )
    write_sample(
        tmp_path, LINE, 'valid/images/b.jpg', 'valid/labels/b.txt', ''
    )
    text = f'train: ../train/images\nval: ../valid/images\n{NAMES}'
    return write_file(tmp_path / 'data.yaml', text)


@pytest.mark.parametrize(
    'image, label, names, data',
    [
        ('a.jpg', 'a.txt', 'classes.txt', '.'),
        ('a.jpg', 'a.txt', 'classes.txt', 'classes.txt'),
        ('a.JPG', 'a.TXT', '_darknet.labels', '.'),
        ('images/a.png', 'labels/a.txt', 'classes.txt', '.'),
        ('images/a.png', 'labels/a.txt', 'labels/classes.txt', 'images'),
        ('images/a.png', 'labels/a.txt', 'images/classes.txt', 'labels'),
        ('images/val/a.jpg', 'labels/val/a.txt', 'obj.names', 'images/val'),
        ('val/images/a.jpg', 'val/labels/a.txt', 'obj.names', 'val'),
        ('obj_train_data/a.jpg', 'obj_train_data/a.txt', 'obj.names', '.'),
        ('photos/a.jpg', 'boxes/a.txt', 'boxes/classes.txt', '.'),
    ],
)
def test_layouts(tmp_path, image, label, names, data):
    write_sample(tmp_path, LINE, image, label, names)
    for path in (tmp_path / image, tmp_path / label):
        write_file(path.with_name(f'._{path.name}'), b'\0\5\x16\7')
    write_file(tmp_path / 'README.txt', 'Exported on 1 May.')
    assert list(convert_boxes(tmp_path / data).values()) == [[BOX]]


@pytest.mark.parametrize(
    'text',
    [
        f'train: ../train/images\nval: ../absent/images\nnc: 2\n{NAMES}',
        'path: ../datasets/parts\ntrain: train\nnames:\n  1: nut\n  0: bolt',
        f'path: .\ntrain: [train/images]\nval:\n{NAMES}',
        f'train: /content/parts-1/train/images\n{NAMES}',
        f'path: C:\\Users\\me\\parts\ntrain: train\\images\n{NAMES}',
        f'train: train.txt\n{NAMES}',
        f'val: train/images\n{NAMES}',
        f'train: train/images\r\n{NAMES}'.encode('utf-16'),
        f'train: train/images\r\n{NAMES}'.encode('utf-8-sig'),
    ],
)
def test_data_yaml(splits, text):
    write_file(splits.parent / 'train.txt', './train/images/a.jpg\r\n\r\n')
    assert convert_boxes(write_file(splits, text)) == {'a.jpg': [BOX]}
    assert find_val_source(splits) is None


def test_yaml_names_stay_text(splits):
    write_file(splits, 'train: train\nnames: [no, 007, 1.10]')
    assert read_annotations(splits).classes == ['007', '1.10', 'no']


def test_each_command_reads_its_split(splits, tmp_path):
    assert find_val_source(tmp_path) == str(tmp_path)
    with pytest.warns(InputWarning, match='only the train split'):
        assert convert_boxes(tmp_path) == {'a.jpg': [BOX]}
    assert convert_boxes(tmp_path / 'valid') == {'b.jpg': [BOX]}
    assert split(splits, '1', classes=['nut'])['steps'][0]['boxes'] == 1
    write_file(tmp_path / 'dets/nut.txt', 'b 0.9 21 31 41 51')
    result = score(splits, tmp_path / 'dets', '1', classes=['nut'])
    assert result['map'] == pytest.approx(100)
    for test_mode, expected in ((False, 'a'), (True, 'b')):
        dataset = IncrementalDataset(
            str(splits), scenario=dict(steps=[['nut']]), test_mode=test_mode
        )
        assert [dataset[0]['img_id'], len(dataset)] == [expected, 1]


def test_ultralytics_results_count_from_zero_or_one(tmp_path):
    write_sample(tmp_path, f'{LINE}0 .1 .1 .1 .1', '007.jpg', '007.txt')

    def score_ids(*ids):
        entries = [
            dict(image_id=7, category_id=id_, bbox=bbox, score=0.9)
            for id_, bbox in zip(ids, (BOX[1:], (5, 4, 10, 8)))
        ]
        return score(tmp_path, write_file(tmp_path / 'r.json', entries), '2')

    assert score_ids(1, 0)['ap'] == dict(bolt=100, nut=100)
    assert score_ids(2)['ap'] == dict(bolt=0, nut=100)
    with pytest.raises(InputError, match='could count from 0 or from 1'):
        score_ids(1)


def test_image_directory_reaches_the_metric(tmp_path):
    write_sample(tmp_path, LINE, 'x/a.jpg', 'y/a.txt', 'y/classes.txt')
    cfg = dict(ann_file='y', img_dir='x', data_root=str(tmp_path))
    metric = IncrementalMetric(
        [str(tmp_path / 'y')],
        dict(steps=[['nut']]),
        0,
        img_dir=get_image_dirs(cfg),
    )
    assert metric.annotations.images[0].boxes[0].bbox == (20, 30, 40, 50)


@pytest.mark.parametrize(
    'line',
    [
        f'\r\n{LINE.strip()}  \r\n\r\n'.encode('utf-8-sig'),
        LINE.encode('utf-16'),
        LINE.replace(' ', '\t'),
        LINE.replace(' ', ', '),
        LINE.replace('.', ','),
        LINE * 2,
        '1.0e+00 3e-1 .5 .2 .25 0.87',
        '1 .2 .375 .4 .375 .3 .625',
        '1 .2 .375 .4 .375 .3 .625 0.87',
        '1 .3 .375 .4 .5 .3 .625 .2 .5',
    ],
)
def test_lines(tmp_path, line):
    assert convert_boxes(write_sample(tmp_path, line)) == {'a.jpg': [BOX]}


def test_polygon_is_the_mask(tmp_path):
    write_sample(tmp_path, f'1 .2 .375 .4 .375 .3 .625\n{LINE}')
    polygon, box = convert_labels(tmp_path)['annotations']
    assert polygon['segmentation'] == [[20, 30, 40, 30, 30, 50]]
    assert 'segmentation' not in box


def test_keypoints_are_not_a_polygon(tmp_path):
    write_sample(tmp_path, f'{LINE.strip()} .9 .9 .1 .1', names='')
    write_file(tmp_path / 'data.yaml', f'kpt_shape: [2, 2]\n{NAMES}')
    assert convert_boxes(tmp_path) == {'a.jpg': [BOX]}


def test_fractions_refer_to_the_displayed_image(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    write_image(write_sample(tmp_path) / 'a.jpg', (80, 100), exif=exif)
    assert convert_boxes(tmp_path) == {'a.jpg': [BOX]}


def test_background_images(tmp_path):
    write_sample(write_sample(tmp_path), '', 'empty.jpg', 'empty.txt')
    write_image(tmp_path / 'missing.jpg')
    write_image(tmp_path / 'unlabelled/c.jpg')
    with pytest.warns(InputWarning) as caught:
        boxes = convert_boxes(tmp_path)
    assert boxes == {'a.jpg': [BOX], 'empty.jpg': [], 'missing.jpg': []}
    assert ['skipped 1' in str(x.message) for x in caught] == [True, False]


def test_each_directory_has_its_own_class_order(tmp_path):
    write_sample(tmp_path / 'day1')
    write_sample(tmp_path / 'day2', LINE, 'b.jpg', 'b.txt')
    write_file(tmp_path / 'day2/classes.txt', '0 nut\n1 bolt')
    assert convert_boxes(tmp_path) == {
        'a.jpg': [BOX],
        'b.jpg': [('bolt', *BOX[1:])],
    }


@pytest.mark.parametrize(
    'name, content, message',
    [
        ('a.txt', f'{LINE}2 .3 .5 .2 .2', r'a\.txt.*line 2: .* no class 2'),
        ('a.txt', '1 30 40 20 20', r'a\.txt.*30 is not a fraction'),
        ('a.txt', f'{LINE}1 .3 .5 .2', 'line 2: expected'),
        ('a.txt', f'{LINE}1 .3 .5 .2 nan', 'nan is not a fraction'),
        ('a.txt', '1 .3 .5 .2 .2 45', '45, is not a confidence'),
        ('b.txt', LINE, r'1 YOLO label files are missing.*b\.txt'),
        ('b.xml', build_voc_xml([]), r'only in another format.*a\.txt'),
        ('classes.txt', 'bolt\n\nnut\npin', 'line 2 is blank'),
        ('obj.names', 'nut\nbolt', 'list different class names'),
        ('data.yaml', f'nc: 3\n{NAMES}', '`nc` is 3, but there are 2'),
        ('data.yaml', 'names: [bolt', r'data\.yaml: cannot read YOLO'),
        ('data.yaml', f'train: absent\n{NAMES}', 'absent, which does not'),
    ],
)
def test_bad_input_names_the_cause(tmp_path, name, content, message):
    write_file(write_sample(tmp_path) / name, content)
    with pytest.raises(InputError, match=message):
        read_annotations(tmp_path)


def test_labels_without_names_are_not_class_directories(tmp_path):
    write_sample(tmp_path, LINE, 'day1/a.jpg', 'day1/a.txt', '')
    with pytest.raises(InputError, match='YOLO labels, but no data.yaml'):
        read_annotations(tmp_path)
