import json
import tracemalloc
from multiprocessing.pool import ThreadPool
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import write_coco, write_voc
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.evaluation import eval_map
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdet_cl import InputError, Scenario
from mmdet_cl.annotations import (
    Annotations,
    Box,
    Detections,
    ImageRecord,
    read_annotations,
    read_detections,
)
from mmdet_cl.apis import score
from mmdet_cl.evaluation import (
    IncrementalMetric,
    compute_average_precision,
    compute_confusion,
)
from mmdet_cl.structures.results import summarize_ap

A, B, C, D = ([x, 11, x + 20, 31] for x in (1, 31, 61, 91))
STEPS = [['zebra', 'none'], ['ant']]


def run_metric(tmp_path, metric):
    path = write_voc(
        tmp_path,
        dict(
            one=[('zebra', *A), ('zebra', *B), ('zebra', *C, 1)],
            two=[('ant', *A), ('ant', *B)],
        ),
    )
    # Zebra: TP, difficult, FP, TP. One ant is a TP, and the other is
    # misclassified as a zebra.
    detections = dict(
        one=[(*A, 0.9, 0), (*C, 0.8, 0), (*B, 0.6, 0), (*D, 0.2, 1)],
        two=[(*B, 0.7, 0), (*A, 0.5, 2)],
    )
    evaluator = IncrementalMetric(str(path), dict(steps=STEPS), 1, metric)
    for id_, rows in reversed(detections.items()):
        table = torch.tensor(rows)
        evaluator.process(
            {},
            [
                dict(
                    img_id=id_,
                    pred_instances=dict(
                        bboxes=table[:, :4] - 1,
                        scores=table[:, 4],
                        labels=table[:, 5].long(),
                    ),
                )
            ],
        )
    return evaluator, evaluator.evaluate(2)


@pytest.mark.parametrize(
    'metric, zebra, ant',
    [
        (None, (6 + 5 * 2 / 3) / 11, 6 / 11),
        ('area', (1 + 2 / 3) / 2, 1 / 2),
        ('coco', (51 + 50 * 2 / 3) / 101, 51 / 101),
    ],
)
def test_ap_equals_analytic_values(tmp_path, metric, zebra, ant):
    expected = {
        'ap.zebra': zebra,
        'ap.ant': ant,
        'old': zebra,
        'new': ant,
        'map': (zebra + ant) / 2,
        'f1': 2 * zebra * ant / (zebra + ant),
    }
    assert run_metric(tmp_path, metric)[1] == pytest.approx(
        {f'continual/{key}': 100 * value for key, value in expected.items()}
    )


def test_confusion(tmp_path):
    metric, _ = run_metric(tmp_path, None)
    assert compute_confusion(
        metric.evaluated_annotations, metric.detections, metric.classes
    ) == dict(zebra=dict(zebra=2), none={}, ant=dict(ant=1, zebra=1))


@pytest.mark.parametrize(
    'ap, expected',
    [
        (dict(a=60, b=20, c=40), dict(map=40, old=60, new=30, f1=40)),
        (dict(a=0, b=0, c=None), dict(map=0, old=0, new=0, f1=0)),
        (dict(a=50), dict(map=50, old=50, new=None, f1=None)),
    ],
)
def test_summaries(ap, expected):
    assert summarize_ap(ap, Scenario('1x3', list('abc'))) == dict(
        expected, ap=ap
    )


def test_coco_ap_equals_pycocotools_in_any_class_order(tmp_path):
    rng = np.random.default_rng(0)
    boxes = [
        (
            int(rng.integers(1, 9)),
            int(rng.choice([2, 5, 9])),
            rng.uniform(10, 90, 4).tolist(),
            int(rng.random() < 0.1),
        )
        for _ in range(60)
    ]
    labels = write_coco(tmp_path / 'x.json', {2: 'b', 5: 'c', 9: 'a'}, boxes)
    results = tmp_path / 'results.json'
    results.write_text(
        json.dumps(
            [
                dict(
                    image_id=image,
                    category_id=category,
                    score=round(rng.random(), 1),
                    bbox=(bbox + rng.normal(0, 3, 4)).tolist(),
                )
                for image, category, bbox, _ in boxes * 2
            ]
        )
    )

    coco_gt = COCO(str(labels))
    reference = COCOeval(coco_gt, coco_gt.loadRes(str(results)), 'bbox')
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    per_class = reference.eval['precision'][..., 0, 2].mean(axis=(0, 1))
    actual = score(labels, results, '2+1', classes=['c', 'a', 'b'])
    assert actual['ap'] == pytest.approx(dict(zip('bca', 100 * per_class)))
    assert actual['map'] == pytest.approx(100 * reference.stats[0])
    assert actual['new'] == actual['ap']['b']


# A process pool would import mmdet again for each example.
@patch('mmdet.evaluation.functional.mean_ap.Pool', ThreadPool)
@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from(['area', '11points']))
def test_voc_ap_equals_eval_map(seed, mode):
    rng = np.random.default_rng(seed)
    rows = rng.uniform(0, 20, (4, 6, 4)) + [0, 0, 25, 25]
    labels, difficult = rng.integers(3, size=(4, 6)), rng.random((4, 6)) < 0.2
    detections = Detections(
        rng.integers(4, size=50),
        rng.integers(3, size=50),
        rng.uniform(0, 20, (50, 4)) + [0, 0, 25, 25],
        rng.random(50).round(1),
    )
    table = np.column_stack(detections[2:])
    _, expected = eval_map(
        [
            [
                table[(detections.images == i) & (detections.labels == c)]
                for c in range(3)
            ]
            for i in range(4)
        ],
        [
            dict(
                bboxes=x[~h],
                labels=y[~h],
                bboxes_ignore=x[h],
                labels_ignore=y[h],
            )
            for x, y, h in zip(rows, labels, difficult)
        ],
        eval_mode=mode,
        use_legacy_coordinate=True,
        nproc=1,
    )
    images = [
        ImageRecord(i, '', 50, 50, list(map(Box, names, x, h.tolist())))
        for i, (names, x, h) in enumerate(
            zip(np.array(list('abc'))[labels], rows, difficult)
        )
    ]
    actual = compute_average_precision(
        Annotations('', 'voc', images, list('abc'), {}),
        detections,
        'abc',
        mode,
    )
    assert list(actual.values()) == pytest.approx(
        [100 * x['ap'] if x['num_gts'] else None for x in expected]
    )


def write_results(path, rows):
    """Write COCO results from rows of (image id, category id, xywh, score)."""
    keys = 'image_id', 'category_id', 'bbox', 'score'
    path.write_text(json.dumps([dict(zip(keys, row)) for row in rows]))
    return path


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from(['coco', 'coco-uncapped']))
def test_coco_ap_equals_pycocotools_with_ties_and_crowds(seed, metric):
    rng = np.random.default_rng(seed)
    ids = [5, 2, 9]
    # Few distinct values, so that IoUs and scores tie.
    bboxes = rng.integers([0, 0, 3, 3], [3, 3, 7, 7], (420, 4)).astype(float)
    indices, scores = rng.choice(3, 420, p=[0.1, 0.7, 0.2]), rng.random(420)
    is_crowd = (np.arange(420) < 20) & (rng.random(420) < 0.1)
    entries = [
        dict(id=i + 1, image_id=ids[indices[i]], category_id=1, bbox=[*bbox])
        | dict(area=1, iscrowd=int(is_crowd[i]), score=scores[i].round(1))
        for i, bbox in enumerate(bboxes)
    ]
    coco_gt = COCO()
    coco_gt.dataset = dict(
        info={},
        images=[dict(id=x) for x in ids],
        categories=[dict(id=1)],
        annotations=entries[:20],
    )
    coco_gt.createIndex()
    reference = COCOeval(coco_gt, coco_gt.loadRes(entries[20:]), 'bbox')
    reference.params.maxDets = [100 if metric == 'coco' else 400]
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    reference.accumulate()

    bboxes[:, 2:] += bboxes[:, :2]
    images = [ImageRecord(x, '', 9, 9, []) for x in ids]
    for i in range(20):
        box = Box('a', tuple(bboxes[i]), bool(is_crowd[i]))
        images[indices[i]].boxes.append(box)
    detections = Detections(
        indices[20:], np.zeros(400, int), bboxes[20:], scores[20:].round(1)
    )
    annotations = Annotations('', 'coco', images, ['a'], {})
    actual = compute_average_precision(annotations, detections, 'a', metric)
    expected = 100 * reference.eval['precision'].mean()
    assert actual['a'] == pytest.approx(expected)


def test_default_metric_does_not_truncate_dense_images(tmp_path):
    rows = [(1, 1, [x * 10, y * 10, 8, 8]) for x, y in np.ndindex(20, 10)]
    labels = write_coco(tmp_path / 'x.json', {1: 'a'}, rows)
    results = write_results(tmp_path / 'r.json', [(*x, 0.9) for x in rows])
    assert score(labels, results, '1')['map'] == pytest.approx(100)
    # 100 of 200 objects reach 51 of COCO's 101 recall thresholds.
    capped = score(labels, results, '1', 'coco')['map']
    assert capped == pytest.approx(100 * 51 / 101)


def test_ap50_ignores_detections_inside_a_crowd(tmp_path):
    objects = [(1, 1, [0, 0, 10, 10]), (1, 1, [50, 50, 100, 100], 1)]
    labels = write_coco(tmp_path / 'x.json', {1: 'a'}, objects)
    # Inside the crowd, 40% inside it, and on the object.
    bboxes = [60, 60, 10, 10], [44, 60, 10, 10], [0, 0, 10, 10]
    rows = [(1, 1, bbox, 0.9 - i / 10) for i, bbox in enumerate(bboxes)]
    results = write_results(tmp_path / 'r.json', rows)
    assert score(labels, results, '1', 'area')['map'] == 50


@pytest.mark.parametrize('parent', ['parts', 'a', '_background_'])
def test_detections_numbered_from_zero_raise(tmp_path, parent):
    objects = [(1, 1, [0, 0, 9, 9]), (1, 2, [20, 20, 9, 9])]
    names = {0: parent, 1: 'a', 2: 'b'}
    labels = write_coco(tmp_path / 'x.json', names, objects)
    data = json.loads(labels.read_text())
    for category in data['categories'][1:] if parent[0] != '_' else ():
        category['supercategory'] = parent
    labels.write_text(json.dumps(data))
    rows = [(image, id_ - 1, bbox, 0.9) for image, id_, bbox in objects]
    results = write_results(tmp_path / 'r.json', rows)
    with pytest.raises(InputError, match="category_id 0 .*'1: a', '2: b'"):
        score(labels, results, '2', classes=['a', 'b'])


def test_memory_for_each_detection(tmp_path):
    labels = write_coco(tmp_path / 'x.json', {1: 'a'}, [(1, 1, [0, 0, 9, 9])])
    rows = [(1, 1, [i / 7, 1.5, 9.5, 9.5], 1 / i) for i in range(1, 5001)]
    results = write_results(tmp_path / 'r.json', rows)
    annotations = read_annotations(labels)
    tracemalloc.start()
    try:
        detections = read_detections(results, annotations, 'a')
        compute_average_precision(annotations, detections, 'a')
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / len(rows) < 350


def test_memory_error_names_the_file(tmp_path, monkeypatch):
    def raise_memory_error(*args, **kwargs):
        raise MemoryError

    labels = write_coco(tmp_path / 'x.json', {1: 'a'}, [(1, 1, [0, 0, 9, 9])])
    monkeypatch.setattr('mmdet_cl.utils.files._read_text', raise_memory_error)
    with pytest.raises(InputError, match=r'x\.json.*does not fit in memory'):
        read_annotations(labels)
