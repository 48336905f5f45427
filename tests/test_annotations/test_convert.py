"""``convert``, the recognition of directories, and checks of class names."""

import json

import pytest
from helpers import build_voc_xml, write_image, write_voc_directory
from label_helpers import (
    build_coco,
    build_labelme,
    convert_boxes,
    convert_labels,
    write_file,
)

from mmdet_cl import InputError
from mmdet_cl.annotations import read_annotations
from mmdet_cl.annotations.class_checks import check_class_names
from mmdet_cl.apis import convert
from mmdet_cl.utils.errors import InputWarning

OBJECT = ('nut', 21, 31, 61, 51)
BOX = ('nut', 20, 30, 40, 20)


def write_formats(root, dataset):
    """Rewrite the COCO ``dataset`` in a directory for each other format."""
    names = {x['id']: x['name'] for x in dataset['categories']}
    write_file(root / 'yolo/classes.txt', '\n'.join(names.values()))
    cvat = ''
    for image in dataset['images']:
        name, width, height = map(image.get, ('file_name', 'width', 'height'))
        stem = name.rpartition('/')[2].rpartition('.')[0]
        objects, shapes, lines = [], [], ''
        cvat += f'<image name="{name}" width="{width}" height="{height}">'
        for entry in dataset['annotations']:
            if entry['image_id'] != image['id']:
                continue
            label, (x, y, w, h) = names[entry['category_id']], entry['bbox']
            objects.append((label, x + 1, y + 1, x + w + 1, y + h + 1))
            points = [[x + w, y], [x, y + h]]
            shapes.append(
                dict(label=label, shape_type='rectangle', points=points)
            )
            lines += (
                f'{[*names.values()].index(label)} {(x + w / 2) / width:.8f} '
                f'{(y + h / 2) / height:.8f} {w / width:.8f} '
                f'{h / height:.8f}\n'
            )
            cvat += (
                f'<box label="{label}" xtl="{x}" ytl="{y}" xbr="{x + w}" '
                f'ybr="{y + h}"/>'
            )
        cvat += '</image>'
        size = width, height
        write_file(root / f'voc/{stem}.xml', build_voc_xml(objects, size))
        write_file(root / f'yolo/{stem}.txt', lines)
        labelme = build_labelme(shapes, name, size)
        write_file(root / f'labelme/{stem}.json', labelme)
    write_file(root / 'cvat/a.xml', f'<annotations>{cvat}</annotations>')


def test_raccoon_has_the_same_boxes_in_each_format(real_data, tmp_path):
    source, images = (
        real_data / 'raccoon/train.json',
        real_data / 'raccoon/images',
    )
    dataset = json.loads(source.read_text())
    write_formats(tmp_path, dataset)
    expected = convert_boxes(source)
    assert len(expected) == 150
    assert sum(map(len, expected.values())) == len(dataset['annotations'])
    for name in ('voc', 'yolo', 'labelme', 'cvat'):
        assert convert_boxes(tmp_path / name, images=images) == expected, name


def test_output_is_portable_and_reads_back(tmp_path):
    write_voc_directory(tmp_path / 'data/voc', dict(a=[OBJECT]))
    output = tmp_path / 'data/out.json'
    assert convert(output.parent, output, rename=dict(nut='pin')) == output
    (image,) = json.loads(output.read_text())['images']
    assert image['file_name'] == 'voc/a.jpg'
    assert convert_boxes(output) == {'a.jpg': [('pin', *BOX[1:])]}
    # An export does not hide the labels that it was made from.
    assert convert_boxes(output.parent) == {'a.jpg': [BOX]}


@pytest.mark.parametrize(
    'output, rename, message',
    [
        ('a.json', None, 'is an input'),
        ('a.jpg', None, r'must be a \.json file'),
        ('b.json', dict(x='a', y='b'), "no class 'x'.*no class 'y'"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, output, rename, message):
    write_image(tmp_path / 'a.jpg')
    write_file(tmp_path / 'a.json', build_labelme([]))
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        convert(tmp_path, tmp_path / output, rename=rename)
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


def test_voc_files_at_every_depth(tmp_path):
    write_voc_directory(tmp_path, dict(a=[OBJECT]))
    write_voc_directory(tmp_path / 'may/day 2', dict(b=[OBJECT]))
    write_image(tmp_path / 'JPEGImages/c.jpg')
    write_file(tmp_path / 'Annotations/c.xml', build_voc_xml([OBJECT]))
    write_file(tmp_path / 'backup/c.xml', build_voc_xml([]))
    write_file(tmp_path / 'may/camera.xml', '<settings/>')
    assert convert_boxes(tmp_path) == {f'{x}.jpg': [BOX] for x in 'abc'}


def test_conflicting_voc_files_raise(tmp_path):
    write_image(tmp_path / 'images/a.jpg')
    write_file(tmp_path / 'first/a.xml', build_voc_xml([OBJECT]))
    write_file(tmp_path / 'second/a.xml', build_voc_xml([]))
    with pytest.raises(InputError, match='first.*second.*different labels'):
        read_annotations(tmp_path)


def test_ids_of_one_file_are_merged(tmp_path):
    write_image(tmp_path / 'a.jpg')
    first, second = dict(bbox=BOX[1:]), dict(bbox=[1, 2, 3, 4], image_id=7)
    data = build_coco([first, second, dict(first, image_id=7)])
    data['images'].append(dict(id=7, file_name='./a.jpg'))
    path = write_file(tmp_path / 'x.json', data)
    assert convert_boxes(path) == {'a.jpg': [BOX, ('nut', 1, 2, 3, 4)]}
    assert read_annotations(path).index_images() == {'1': 0, '7': 0}


def test_directories_of_coco_files(tmp_path):
    for name in ('train', 'valid'):
        write_image(tmp_path / name / 'a.jpg')
        data = build_coco([dict(bbox=BOX[1:])])
        write_file(tmp_path / name / '_annotations.coco.json', data)
    assert convert_boxes(tmp_path / 'train') == {'a.jpg': [BOX]}
    assert len(convert_labels(tmp_path)['annotations']) == 2
    assert len(read_annotations(tmp_path).index_images()) == 2
    write_file(tmp_path / 'train/other.json', data)
    with pytest.raises(InputError, match='several COCO files'):
        read_annotations(tmp_path)


@pytest.mark.parametrize('name', ['Label/a.txt', '_annotations.csv'])
def test_unknown_labels_are_not_class_directories(tmp_path, name):
    write_image(tmp_path / 'nut/a.jpg')
    write_file(tmp_path / 'nut' / name, 'nut 20 30 60 50')
    with pytest.raises(InputError, match=f'{name}.*Known formats'):
        read_annotations(tmp_path)


def test_all_class_faults_are_named_at_once(tmp_path):
    def read_classes(directory, names, difficult=()):
        objects = [(x, 1, 1, 9, 9, int(x in difficult)) for x in names]
        write_voc_directory(tmp_path / directory, dict(a=objects))
        return read_annotations(tmp_path / directory)

    train = read_classes('train', ['Cat', 'hot_dog', 'nut', 'x', 'y'], 'xy')
    val = read_classes('val', ['Nut', 'cat', 'pin', 'x'])
    with (
        pytest.warns(InputWarning) as caught,
        pytest.raises(InputError, match="'Cat'.*'hot_dog'.*'Nut'.*--rename"),
    ):
        check_class_names(train, val, ['cat', 'hot dog'])
    difficult, unknown = (str(x.message) for x in caught)
    assert "objects of 'x', 'y'," in difficult
    assert "labels 'pin', 'x'," in unknown
    with pytest.raises(InputError, match="'A' and 'a'.*'B' and 'b'"):
        read_classes('case', 'aAbB')
