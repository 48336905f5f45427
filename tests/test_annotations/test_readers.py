import json

import pytest
from helpers import build_voc_xml, write_coco, write_voc

from mmdet_cl import InputError
from mmdet_cl.annotations import Box, read_annotations, read_detections
from mmdet_cl.utils.errors import InputWarning

CAT = ('猫 cat', 11, 21, 31.5, 41)


@pytest.mark.parametrize(
    'content',
    [
        build_voc_xml([CAT]).encode(),
        build_voc_xml([CAT]).encode('utf-8-sig'),
        build_voc_xml([CAT]).encode('utf-16'),
        build_voc_xml([CAT], size=None).replace('><', '>\r\n<').encode(),
        build_voc_xml([(' 猫 cat\n', *CAT[1:], '')], size=(100.0, 0)).encode(),
    ],
)
def test_voc_encodings_and_whitespace(tmp_path, content):
    (tmp_path / 'a.xml').write_bytes(content)
    (tmp_path / 'a.PNG').touch()
    (image,) = read_annotations(tmp_path).images
    assert image.boxes == [Box('猫 cat', (10, 20, 30.5, 40), False)]
    assert image.path == str(tmp_path / 'a.PNG')


def test_small_boxes_are_kept_and_empty_boxes_counted(tmp_path):
    path = write_voc(
        tmp_path,
        dict(a=[('x', 5, 5, 6, 6), ('x', 5, 5, 5, 9), ('x', 1, 1, 9, 9, 1)]),
    )
    with pytest.warns(InputWarning, match='skipped 1 boxes'):
        (image,) = read_annotations(path).images
    assert image.boxes == [
        Box('x', (4, 4, 5, 5)),
        Box('x', (0, 0, 8, 8), True),
    ]


@pytest.mark.parametrize(
    'content, message',
    [
        (build_voc_xml([CAT])[:-9], r'a\.xml: cannot read VOC labels'),
        ('<annotations/>', r'a\.xml.*"CVAT for images"'),
        ('<labels/>', r"no labels in a known format.*'a\.xml'"),
        (build_voc_xml([('x', 1, 1, '2,5', 3)]), r"a\.xml.*'2,5'"),
        (build_voc_xml([('x', 1, 1, 'nan', 3)]), 'not finite'),
        (build_voc_xml([('x', 1, 1, '', 3)]), '<xmax>'),
        (build_voc_xml([('x', 1, 1, 2, 3, 'maybe')]), "'maybe'"),
        (
            build_voc_xml([('Car', 1, 1, 2, 2), ('car', 1, 1, 2, 2)]),
            'only in case',
        ),
    ],
)
def test_bad_voc_names_the_file_and_cause(tmp_path, content, message):
    (tmp_path / 'a.xml').write_text(content, 'utf-8')
    with pytest.raises(InputError, match=message):
        read_annotations(tmp_path)


@pytest.mark.parametrize(
    'lines, message',
    [('a\nb', r'b\.xml'), ('a\na', 'more than once'), ('\n', 'no VOC XML')],
)
def test_bad_image_sets(tmp_path, lines, message):
    path = write_voc(tmp_path, dict(a=[]))
    path.write_text(lines)
    with pytest.raises(InputError, match=message):
        read_annotations(path)


def test_coco_is_read_by_name(tmp_path):
    annotations = read_annotations(
        write_coco(
            tmp_path / 'x.json',
            {9: 'Zebra', 0: 'ant'},
            [('img', 9.0, [1, 2, 3, 4]), ('img', '0', [0, 0, 5, 5], 1)],
        )
    )
    assert annotations.classes == ['ant', 'Zebra']
    assert annotations.images[0].boxes == [
        Box('Zebra', (1, 2, 4, 6)),
        Box('ant', (0, 0, 5, 5), True),
    ]


@pytest.mark.parametrize(
    'edit, message',
    [
        (lambda d: d.pop('categories'), "'categories' is missing"),
        (lambda d: d['annotations'][0].update(image_id=5), 'no image_id 5'),
        (
            lambda d: d['annotations'][0].update(category_id=5),
            'no category_id 5',
        ),
        (lambda d: d['annotations'][0].update(bbox=[]), r'not \[x, y, w, h\]'),
        (lambda d: d['categories'][0].update(name=None), 'has no name'),
        (lambda d: d['images'].append(d['images'][0]), 'two images'),
        (lambda d: d.update(images=None), 'not iterable'),
        (lambda d: d.update(annotations=[7]), 'not subscriptable'),
        (lambda d: d['images'][0].update(file_name=7), 'has no attribute'),
        (lambda d: d['annotations'][0].update(bbox=None), 'has no len'),
    ],
)
def test_bad_coco_names_the_file_and_cause(tmp_path, edit, message):
    path = write_coco(tmp_path / 'x.json', {1: 'a'}, [(1, 1, [1, 2, 3, 4])])
    data = json.loads(path.read_text())
    edit(data)
    path.write_text(json.dumps(data))
    with pytest.raises(InputError, match=rf'x\.json.*{message}'):
        read_annotations(path)


@pytest.mark.parametrize(
    'entry, message',
    [(dict(image_id=1), "'category_id' is missing"), (7, 'not subscriptable')],
)
def test_bad_coco_results(tmp_path, entry, message):
    path = write_coco(tmp_path / 'x.json', {1: 'a'}, [(1, 1, [1, 2, 3, 4])])
    results = tmp_path / 'results.json'
    results.write_text(json.dumps([entry]))
    with pytest.raises(InputError, match=rf'results\.json.*{message}'):
        read_detections(results, read_annotations(path), ['a'])


def test_a_bug_in_the_voc_reader_keeps_its_type(tmp_path, monkeypatch):
    (tmp_path / 'a.xml').write_text(build_voc_xml([CAT]), 'utf-8')
    monkeypatch.setattr('mmdet_cl.annotations.voc.normalize_name', None)
    with pytest.raises(TypeError, match='not callable'):
        read_annotations(tmp_path)


@pytest.fixture
def dog_annotations(tmp_path):
    (tmp_path / 'dets').mkdir()
    return read_annotations(
        write_voc(
            tmp_path,
            {'a': [('dog', 1, 1, 9, 9)], 'b c': [('hot_dog', 1, 1, 9, 9)]},
        )
    )


def test_comp4_files_are_matched_by_the_longest_name(
    tmp_path, dog_annotations
):
    (tmp_path / 'dets/comp4_det_test_hot_dog.txt').write_text(
        'b c .5 1 2 3 4\n'
    )
    with pytest.warns(InputWarning, match="no file for 'dog'"):
        detections = read_detections(
            tmp_path / 'dets', dog_annotations, dog_annotations.classes
        )
    assert [x.tolist() for x in detections] == [
        [1],
        [1],
        [[0, 1, 2, 3]],
        [0.5],
    ]


@pytest.mark.parametrize(
    'name, text, message',
    [
        ('dog.txt', '\nz .5 1 2 3 4', "line 2: .* no image 'z'"),
        ('dog.txt', 'a 1 2 3 4', 'line 1: expected'),
        ('dog.txt', 'a nan 1 2 3 4', 'not finite'),
        ('comp4_det_test_Dog.txt', '', 'named for none'),
        ('notes.txt', '', 'no files of detections'),
    ],
)
def test_bad_comp4(tmp_path, dog_annotations, name, text, message):
    (tmp_path / 'dets' / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_detections(tmp_path / 'dets', dog_annotations, ['dog'])
