import json

import pytest

from mmdet_cl.apis import score, split
from mmdet_cl.utils.errors import InputWarning


@pytest.mark.parametrize(
    'steps, expected',
    [
        ('19+1', [[16276, 275], [15720, 831], [16276, 831]]),
        ('15+5', [[14865, 1686], [13254, 3297], [14865, 3297]]),
        ('10+10', [[9570, 6981], [5934, 10617], [9570, 10617]]),
    ],
)
def test_images_per_step_on_voc0712(voc_labels, steps, expected):
    data = sorted(voc_labels.glob('VOCdevkit/*/ImageSets/Main/trainval.txt'))
    assert [
        [step['images'] for step in split(data, steps, protocol)['steps']]
        for protocol in ('disjoint', 'disjoint-latest', 'overlapped')
    ] == expected


def test_tiny_yolov2_matches_reference_ap(voc_labels):
    directory = voc_labels / 'tiny-yolov2-voc07-test'
    expected = json.loads((directory / 'expected_ap.json').read_text())
    actual = score(
        voc_labels / 'VOCdevkit/VOC2007/ImageSets/Main/test.txt',
        directory,
        '15+5',
    )
    assert actual['ap'] == pytest.approx(
        {name: 100 * ap for name, ap in expected['per_class'].items()},
        abs=0.01,
    )
    assert actual['map'] == pytest.approx(100 * expected['mAP'], abs=0.01)


def test_bccd_loads_without_year_and_with_empty_boxes(real_data):
    directory = real_data / 'bccd/Annotations'
    with pytest.warns(InputWarning, match='skipped 2 boxes'):
        (step,) = split(directory, 3)['steps']
    objects = sum(p.read_text().count('<object>') for p in directory.iterdir())
    assert step == dict(
        classes=['Platelets', 'RBC', 'WBC'], images=364, boxes=objects - 2
    )
