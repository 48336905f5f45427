"""Thresholds, error cases and the assessment of damage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdet_cl.annotations import Annotations, Box, Detections, ImageRecord
from mmdet_cl.evaluation.class_metrics import compute_class_metrics
from mmdet_cl.evaluation.damage import assess_retention
from mmdet_cl.evaluation.error_cases import find_changes, find_errors
from mmdet_cl.evaluation.thresholds import compute_threshold_curves


def make_bbox(index):
    return (20 * index, 0, 20 * index + 10, 10)


def make_detections(*rows):
    """Build detections in one image from rows of (label, index, score)."""
    labels = np.array([row[0] for row in rows], int)
    bboxes = np.reshape([make_bbox(row[1]) for row in rows], (-1, 4))
    scores = np.array([row[2] for row in rows], np.float32)
    return Detections(0 * labels, labels, bboxes.astype(float), scores)


def make_annotations(names, ignored=()):
    boxes = [Box(x, make_bbox(i), i in ignored) for i, x in enumerate(names)]
    return Annotations('', 'coco', [ImageRecord(0, '', 0, 0, boxes)], [], {})


def test_suggested_threshold_is_in_the_middle_of_the_best_interval():
    detections = make_detections(
        (0, 0, 0.9), (0, 7, 0.7), (0, 1, 0.6), (0, 8, 0.2), (1, 9, 0.9)
    )
    curves = compute_threshold_curves(
        make_annotations('aaab'), detections, 'abc'
    )
    assert list(curves) == ['a', 'b']
    # F1 is 2/4, 2/5, 4/6 and 4/7. The third holds from 0.21 to 0.60.
    assert curves['a'].suggest_threshold() == pytest.approx(
        dict(score_thr=0.41, precision=200 / 3, recall=200 / 3, f1=200 / 3)
    )
    assert curves['a'].precision[[19, 69, 89]].tolist() == [50, 50, 100]
    assert np.isnan(curves['a'].precision[90]) and not curves['a'].recall[90]
    assert curves['b'].suggest_threshold() is None


def test_false_positives_and_misses():
    detections = make_detections(
        *[(0, 0, 0.9), (0, 0, 0.75)],  # a duplicate
        (0, 1, 0.25),  # below the threshold
        (0, 2, 0.625),  # on another class
        (0, 3, 0.9),  # on an ignored object
        (2, 9, 0.9),  # of an unlabelled class
    )
    false_positives, misses = find_errors(
        make_annotations('aabaz', [3]), detections, 'abc', {'a', 'b'}, 0.5
    )
    assert false_positives == [
        (0, 'a', make_bbox(0), 0.75, None, 'a'),
        (0, 'a', make_bbox(2), 0.625, None, 'b'),
    ]
    assert [case[1:4] for case in misses] == [
        ('a', make_bbox(1), 0.25),
        ('b', make_bbox(2), 0),
    ]


@given(
    st.text('ab', min_size=1, max_size=5),
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 5), st.integers(1, 9)),
        max_size=10,
    ),
)
def test_cases_and_curves_agree_with_the_table(names, rows):
    annotations = make_annotations(names)
    detections = make_detections(*((a, b, c / 10) for a, b, c in rows))
    metrics = compute_class_metrics(annotations, detections, 'ab', 0.7)
    curves = compute_threshold_curves(annotations, detections, 'ab')
    errors = find_errors(annotations, detections, 'ab', metrics, 0.7)
    for name, expected in metrics.items():
        false_count, miss_count = (
            sum(case.name == name for case in cases) for cases in errors
        )
        true_count = names.count(name) - miss_count
        recall = pytest.approx(100 * true_count / names.count(name))
        assert expected['recall'] == recall == curves[name].recall[69]
        if count := true_count + false_count:
            precision = pytest.approx(100 * true_count / count)
            assert expected['precision'] == precision
            assert curves[name].precision[69] == precision
        else:
            assert expected['precision'] is None


def test_changes_are_old_detections_that_cross_the_threshold():
    before = make_detections(
        (0, 0, 0.75), (0, 1, 0.9), (0, 2, 0.51), (0, 3, 0.25)
    )
    after = make_detections(
        (1, 0, 0.9), (0, 1, 0.6), (0, 2, 0.49), (0, 3, 0.625)
    )
    assert find_changes(make_annotations('b'), before, after, 'a', 0.5) == [
        (0, 'a', make_bbox(0), 0, 0.75, 'b'),
        (0, 'a', make_bbox(3), 0.625, 0.25, None),
    ]


def make_group(**classes):
    """Build a group of metrics from each class's (objects, ap, recall)."""
    keys = 'objects', 'ap', 'recall'
    objects, ap, recall = np.array(list(classes.values())).T
    return dict(
        zip(keys, (objects.sum(), ap.mean(), recall.mean())),
        classes={name: dict(zip(keys, x)) for name, x in classes.items()},
    )


@pytest.mark.parametrize(
    'method, after, agreement, expected',
    [
        ('auto', (30, 78, 75), (9, 99, 89), ('retained', [], [])),
        ('auto', (30, 78, 75), (4, 100, 100), ('unmeasured', [], ['b'])),
        ('auto', (30, 70, 80), (9, 99, 89), ('damaged', ['a'], [])),
        ('auto', (30, 80, 60), (9, 99, 89), ('damaged', ['a'], [])),
        ('auto', (30, 80, 80), (3, 0, 0), ('damaged', ['b'], [])),
        ('auto', (30, 80, 80), (2, 0, 0), ('unmeasured', [], ['b'])),
        ('branch', (30, 80, 80), (2, 0, 0), ('frozen', [], [])),
    ],
)
def test_retention_status(method, after, agreement, expected):
    summary = dict(
        method=method,
        old_classes=['a', 'b'],
        old_before=make_group(a=(30, 80, 80)),
        old_after=make_group(a=after),
        agreement=make_group(b=agreement),
        improved_before=None,
        improved_after=None,
    )
    assert tuple(assess_retention(summary).values()) == expected


def test_a_small_loss_in_every_class_is_damage():
    summary = dict(
        method='finetune',
        old_classes=['a', 'b'],
        old_before=make_group(a=(30, 80, 80), b=(30, 80, 80)),
        old_after=make_group(a=(30, 74, 80), b=(30, 73, 80)),
        **dict.fromkeys(('agreement', 'improved_before', 'improved_after')),
    )
    assert assess_retention(summary)['damaged_classes'] == ['b', 'a']


def test_a_detection_inside_a_crowd_is_no_false_positive():
    annotations = make_annotations('')
    annotations.images[0].boxes.append(Box('a', (0, 0, 60, 60), True))
    detections = make_detections((0, 1, 0.9), (0, 4, 0.9))
    cases, _ = find_errors(annotations, detections, 'a', {'a'}, 0.5)
    assert [case.bbox for case in cases] == [make_bbox(4)]
