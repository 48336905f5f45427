import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes

from mmdet_cl.datasets import (
    CenterFit,
    CenterRandomWarp,
    RandomColorMatrix,
    RandomScaleShift,
)


def make_results(width, height, box):
    image = np.zeros((height, width, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    return dict(
        img=image,
        ori_shape=(height, width),
        gt_bboxes=np.array([box], np.float32),
        gt_bboxes_labels=np.array([3]),
        gt_ignore_flags=np.array([False]),
    )


@given(st.integers(0, 999), st.integers(40, 90), st.integers(40, 90))
def test_boxes_follow_the_pixels(seed, width, height):
    np.random.seed(seed)
    results = CenterRandomWarp(192)(
        make_results(width, height, (5, 9, 30, 38))
    )
    assert (
        results['img'].shape == (192, 192, 3)
        and results['img'].dtype == np.uint8
    )
    assert len(results['gt_bboxes']) == len(results['gt_bboxes_labels'])
    ys, xs = np.nonzero(results['img'][..., 0] > 128)
    if len(xs):
        assert results['gt_bboxes'][0] == pytest.approx(
            [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=0.75
        )


@pytest.mark.parametrize(
    'box, expected',
    [
        ((0, 30, 30, 70), [[0, 5, 5, 45]]),  # its centre is outside the window
        ((0, 0, 20, 20), []),
    ],
)
def test_boxes_are_clipped_and_dropped_if_empty(box, expected):
    warp = CenterRandomWarp(50, scales=[0.5], max_shift=0, flip_prob=0)
    assert warp(make_results(100, 100, box))['gt_bboxes'].tolist() == expected


def test_fit_centres_the_image():
    results = CenterFit(100)(make_results(200, 120, (20, 40, 60, 80)))
    assert results['gt_bboxes'].tolist() == [[10, 40, 30, 60]]
    assert results['border'].tolist() == [20, 80, 0, 100]
    assert results['scale_factor'] == (0.5, 0.5)
    assert (results['img'][40:60, 10:30] == 255).all()
    assert results['img'].sum() == 20 * 20 * 3 * 255


@given(st.integers(0, 999))
def test_color_matrix_equals_three_sequential_blends(seed):
    image = np.random.default_rng(seed).integers(0, 256, (6, 5, 3), np.uint8)
    np.random.seed(seed)
    actual = RandomColorMatrix(lighting=0)(dict(img=image))['img']

    np.random.seed(seed)
    grey = (image @ [0.114, 0.587, 0.299])[..., None]
    expected = image.astype(float)
    for index in np.random.permutation(3):
        factor = np.random.uniform(0.6, 1.4)
        expected = (
            factor * expected + (1 - factor) * [0, grey.mean(), grey][index]
        )
    assert np.abs(actual - expected.clip(0, 255)).max() <= 1


@given(st.integers(0, 999))
def test_scale_shift_moves_boxes_with_their_pixels(seed):
    np.random.seed(seed)
    image = np.zeros((60, 90, 3), np.uint8)
    image[20:40, 30:70] = 255
    results = RandomScaleShift(pad_val=0)(
        dict(
            img=image,
            gt_bboxes=HorizontalBoxes([[30, 20, 70, 40]]),
            gt_bboxes_labels=np.array([3]),
        )
    )
    rows, columns = np.nonzero(results['img'][..., 0] > 127)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert results['img'].shape == image.shape
    assert results['gt_bboxes'].numpy()[0] == pytest.approx(expected, abs=0.7)
