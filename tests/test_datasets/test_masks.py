import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from pycocotools import mask as mask_utils
from zoo_helpers import write_shapes

from mmdet_cl import Scenario
from mmdet_cl.datasets import IncrementalDataset, RandomScaleShift


def load_masks(path):
    """Return each object's mask and box, through mmdet's own loading."""
    dataset = IncrementalDataset(
        str(path),
        scenario=Scenario([['wedge']], protocol='all'),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations', with_mask=True),
        ],
    )
    samples = [dataset[index] for index in range(len(dataset))]
    assert not any(x['gt_ignore_flags'].any() for x in samples)
    return [
        pair
        for x in samples
        for pair in zip(x['gt_masks'].masks, x['gt_bboxes'].numpy())
    ]


def compute_iou(mask, bbox, is_wedge):
    """Compare with the box, or with its upper left half."""
    y, x = np.mgrid[: mask.shape[0], : mask.shape[1]] + 0.5
    u, v = (
        (x - bbox[0]) / (bbox[2] - bbox[0]),
        (y - bbox[1]) / (bbox[3] - bbox[1]),
    )
    expected = (
        (u > 0) & (v > 0) & ((u + v if is_wedge else np.maximum(u, v)) < 1)
    )
    return (expected & (mask > 0)).sum() / (expected | (mask > 0)).sum()


@pytest.mark.parametrize('mask_interval', [0, 1, 2])
def test_a_missing_mask_is_the_mean_shape_or_the_box(mask_interval, tmp_path):
    path = write_shapes(
        tmp_path / 'a', ['wedge'], 2, mask_interval=mask_interval
    )
    objects = load_masks(path)
    assert len(objects) == 4
    for mask, bbox in objects:
        assert compute_iou(mask, bbox, is_wedge=mask_interval > 0) > 0.9


def test_mean_shape_comes_from_rle_and_replaces_an_invalid_polygon(tmp_path):
    path = write_shapes(tmp_path / 'a', ['wedge'], 1)
    labels = json.loads(path.read_text())
    first, second = labels['annotations']
    (rle,) = mask_utils.frPyObjects(first['segmentation'], 96, 128)
    first['segmentation'] = dict(rle, counts=rle['counts'].decode())
    second['segmentation'] = [[1, 2, 3, 4]]
    path.write_text(json.dumps(labels))
    ious = [compute_iou(*x, is_wedge=True) for x in load_masks(path)]
    assert len(ious) == 2 and min(ious) > 0.85


@given(st.integers(0, 1000))
def test_scale_shift_moves_masks_with_their_boxes(seed):
    np.random.seed(seed)
    bboxes = np.array([[0, 0, 12, 10], [30, 20, 60, 44]])
    masks = np.zeros((2, 48, 64), np.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, bboxes):
        mask[y1:y2, x1:x2] = 1
    results = RandomScaleShift()(
        dict(
            img=np.zeros((48, 64, 3), np.uint8),
            gt_bboxes=HorizontalBoxes(bboxes),
            gt_masks=BitmapMasks(masks, 48, 64),
        )
    )
    np.testing.assert_allclose(
        results['gt_masks'].get_bboxes('hbox').numpy(),
        results['gt_bboxes'].numpy(),
        atol=1,
    )
