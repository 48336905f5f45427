import numpy as np
import pytest

from mmdet_cl.annotations import Annotations, Box, Detections, ImageRecord
from mmdet_cl.evaluation import compute_retention
from mmdet_cl.reporting.addition import format_summary


def make_bbox(index):
    return (20 * index, 0, 20 * index + 10, 10)


def make_detections(*rows):
    """Build detections in one image from rows of (label, index, score)."""
    labels, indices, scores = map(np.array, zip(*rows))
    boxes = np.array([make_bbox(index) for index in indices], float)
    return Detections(0 * labels, labels, boxes, scores)


def make_annotations(*images):
    """Build annotations from the class names of each image's objects."""
    records = [
        ImageRecord(
            i, '', 0, 0, [Box(x, make_bbox(j)) for j, x in enumerate(names)]
        )
        for i, names in enumerate(images)
    ]
    return Annotations('', 'coco', records, [], {})


def render_summary(annotations, before, after, old_classes, new_classes):
    """Return the printed summary on one line."""
    summary = dict(
        compute_retention(
            annotations, before, after, old_classes, new_classes, 0.5
        ),
        **dict.fromkeys(
            ('val_images', 'held_back', 'score_thr', 'config', 'checkpoint')
        ),
        old_classes=old_classes,
        new_classes=new_classes,
    )
    return ' '.join(format_summary(summary).split())


def test_metrics_before_and_after():
    boxes = [Box(name, make_bbox(i)) for i, name in enumerate('aacc')]
    annotations = Annotations(
        '', 'coco', [ImageRecord(0, '', 0, 0, boxes)], [], {}
    )
    before = make_detections(
        (0, 0, 0.9), (0, 1, 0.8), (1, 5, 0.9), (1, 6, 0.6), (1, 7, 0.1)
    )
    after = make_detections(
        *[(0, 9, 0.9), (0, 0, 0.8), (0, 1, 0.2)],
        *[(1, 5, 0.7)],
        *[(2, 2, 0.4), (2, 3, 0.3)],
    )
    metrics = {
        key: (
            list(x['classes']),
            x['objects'],
            x['ap'],
            x['precision'],
            x['recall'],
        )
        for key, x in compute_retention(
            annotations, before, after, 'ab', 'cd', 0.5
        ).items()
        if key in ('new', 'old_before', 'old_after', 'agreement')
    }
    assert metrics == dict(
        new=(['c'], 2, 100, None, 0),
        old_before=(['a'], 2, 100, 100, 100),
        old_after=(['a'], 2, pytest.approx(200 / 3), 50, 50),
        agreement=(['b'], 2, 50, 100, 50),
    )


def test_summary_names_the_most_degraded_old_class():
    boxes = [Box(name, make_bbox(i)) for i, name in enumerate('abc')]
    annotations = Annotations(
        '', 'coco', [ImageRecord(0, '', 0, 0, boxes)], [], {}
    )
    before, after = (
        make_detections((0, 0, 0.9), (1, 1, 0.9)),
        make_detections((0, 0, 0.9)),
    )
    lines = render_summary(annotations, before, after, 'ab', 'c')
    assert '2 old classes, after 2 50.0 100.0 50.0 –' in lines
    assert 'Worst: b, before 1 100.0 100.0 100.0 –' in lines
    assert 'Worst: b, after 1 0.0 – 0.0 –' in lines


def test_worst_class_by_recall_at_an_unchanged_ap():
    annotations = make_annotations('abc')
    before = make_detections((0, 0, 0.9), (1, 1, 0.9))
    after = make_detections((0, 0, 0.9), (1, 1, 0.4))
    text = render_summary(annotations, before, after, 'ab', 'c')
    assert 'Worst: b, after 1 100.0 – 0.0 –' in text
    assert 'Worst: a' not in text


def test_a_removed_wrong_label_is_a_correction():
    annotations = make_annotations('ac')
    before = make_detections((0, 1, 0.9), (1, 1, 0.6), (0, 0, 0.8))
    after = make_detections((0, 0, 0.8), (2, 1, 0.9))
    summary = compute_retention(annotations, before, after, 'ab', 'c', 0.5)
    assert summary['old_before'] == summary['old_after']
    assert summary['old_before']['ap'] == 100
    assert summary['agreement'] is None
    assert summary['wrong_labels'] == dict(
        before=dict(objects=1, classes=dict(a=1, b=1)),
        after=dict(objects=0, classes={}),
    )
    text = render_summary(annotations, before, after, 'ab', 'c')
    assert "old label ('a', 'b'): 1 before, 0 after" in text
    assert '1 of 2 old classes are unmeasured' in text
    assert 'False positives on other images are NOT MEASURED' in text


def test_false_positives_are_counted_on_images_without_the_class():
    annotations = make_annotations('c', 'd', 'a', '', '')
    after = make_detections((2, 0, 0.9), (2, 0, 0.9), (2, 0, 0.9), (3, 0, 0.4))
    after = after._replace(images=np.arange(4))
    before = make_detections((0, 0, 0.1))
    summary = compute_retention(annotations, before, after, 'ab', 'cd', 0.5)
    assert summary['false_positives'] == pytest.approx(
        dict(images=3, rate=100 / 3)
    )
    assert summary['class_false_positives'] == dict(
        c=dict(images=4, rate=50), d=dict(images=4, rate=0)
    )
    text = render_summary(annotations, before, after, 'ab', 'cd')
    assert 'in 33.3% of the 3 images that hold none' in text
