import math

import pytest
import torch
from helpers import (
    SIDE,
    build_box_batch,
    build_instances,
    build_model,
    build_model_config,
    build_random_outputs,
    build_samples,
    build_teacher_outputs,
    compute_official_radius,
    compute_reference_loss,
    get_maps,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mmdet_cl.models.dense_heads import compute_centernet_loss
from mmdet_cl.models.losses import gaussian_focal_loss_with_logits
from mmdet_cl.models.task_modules import (
    center_coder,
    decode_centers,
    draw_heatmap,
    encode_centers,
)

SHAPE = (SIDE, SIDE)
coordinates = st.integers(0, 40)
boxes = st.builds(
    lambda x, y, w, h, label: (x, y, x + w, y + h, label),
    coordinates,
    coordinates,
    st.integers(1, 24),
    st.integers(1, 24),
    st.integers(0, 2),
)
batches = st.lists(st.lists(boxes, max_size=5), min_size=1, max_size=3)


@pytest.fixture(scope='module')
def head():
    return build_model(build_model_config(), 3).bbox_head


def test_official_radius_matches_reference():
    sizes = torch.cartesian_prod(*[torch.arange(0.5, 128)] * 2)
    assert center_coder.RADIUS_RULES['official'](sizes).floor().tolist() == [
        compute_official_radius(w, h) for w, h in sizes.tolist()
    ]


@given(batches, st.integers(0, 2))
def test_loss_matches_equations_2_and_4(head, images, first_class):
    outputs = build_random_outputs(len(images), 3)
    losses = compute_centernet_loss(
        head,
        get_maps(outputs),
        SHAPE,
        build_box_batch(images),
        first_class=first_class,
    )
    focal, size, offset = compute_reference_loss(outputs, images, first_class)
    assert [x.item() for x in losses.values()] == pytest.approx(
        [focal, 0.1 * size, offset], rel=1e-4
    )
    sum(losses.values()).backward()
    assert not outputs.logits[0].grad[:, :first_class].any()


def test_loss_matches_stock_head():
    stock = build_model(build_model_config('stock-centernet'), 3).bbox_head
    images = [[(3, 5, 60, 50, 0), (30, 30, 41, 64, 2)], [], [(1, 1, 9, 8, 1)]]
    outputs = build_random_outputs(3, 3)
    logits, wh, offset = get_maps(outputs)
    assert_close(
        compute_centernet_loss(
            stock, (logits, wh, offset), SHAPE, build_box_batch(images)
        ),
        stock.loss_by_feat(
            [logits.sigmoid()],
            [wh],
            [offset],
            list(map(build_instances, images)),
            outputs.metas,
        ),
    )


def test_heatmap_is_independent_of_chunk_size(monkeypatch):
    targets = encode_centers(
        build_box_batch([[(i, i, i + 30, 2 * i + 20, 0) for i in range(7)]]),
        SHAPE,
        (16, 16),
    )
    expected = draw_heatmap(targets, (1, 1, 16, 16), 'official')
    monkeypatch.setattr(center_coder, '_DRAW_CELLS', 2 * 16 * 16)
    assert torch.equal(
        draw_heatmap(targets, (1, 1, 16, 16), 'official'), expected
    )


def test_out_of_bounds_boxes_are_clipped_or_invalidated():
    targets = encode_centers(
        build_box_batch(
            [
                [
                    (-40, -40, 8, 8, 0),
                    (60, 60, 99, 99, 0),
                    (70, 0, 90, 9, 0),
                    (9, 9, 5, 20, 0),
                    (math.nan, 0, 9, 9, 0),
                ]
            ]
        ),
        SHAPE,
        (16, 16),
    )
    assert targets.boxes.valid.tolist() == [True, True, False, False, False]
    heatmap = draw_heatmap(targets, (1, 1, 16, 16), 'official')[0, 0]
    assert heatmap.nonzero().tolist() == [[1, 1], [15, 15]]


def test_ignored_box_is_neither_target_nor_background(head):
    outputs = build_random_outputs(1, 3)
    losses = compute_centernet_loss(
        head,
        get_maps(outputs),
        SHAPE,
        build_box_batch([[]]),
        build_box_batch([[(8, 8, 40, 40, 1)]]),
    )
    sum(losses.values()).backward()
    assert (outputs.logits[0].grad == 0).nonzero().tolist() == [[0, 1, 6, 6]]
    assert losses['loss_wh'] == 0


def test_focal_loss_is_finite_for_extreme_logits():
    logits = torch.tensor([-200.0, 200, -200, 200], requires_grad=True)
    peaks = torch.tensor([True, True, False, False])
    loss = gaussian_focal_loss_with_logits(logits, peaks.float(), peaks)
    loss.backward()
    assert loss.item() == 200
    assert logits.grad.tolist() == [-0.5, 0, 0, 0.5]


def test_decoding_channels_last_maps():
    rows = [(10, 6, 31, 45, 2, 0.9), (40, 40, 50, 47, 0, 0.4)]
    logits, wh, offset = (
        x.contiguous(memory_format=torch.channels_last)
        for x in get_maps(build_teacher_outputs([rows], 3))
    )
    logits[0, 2, 6, 6] = 1  # not scores local maximum
    bboxes, labels, scores = decode_centers(
        logits.sigmoid(), wh, offset, SHAPE, 2
    )
    assert_close(
        torch.cat([bboxes[0], labels.T, scores.T], 1), torch.tensor(rows)
    )


def test_prediction_inverts_letterbox_and_applies_soft_nms(head):
    outputs = build_teacher_outputs(
        [
            [
                (0, 16, 30, 40, 0, 0.9),
                (10, 16, 40, 40, 0, 0.8),
                (50, 20, 70, 30, 1, 0.7),
            ]
        ],
        3,
    )
    meta = dict(
        batch_input_shape=SHAPE,
        ori_shape=(64, 128),
        scale_factor=(0.5, 0.5),
        border=(16, 48, 0, 64),
    )
    (result,) = head.predict_by_feat(*([x] for x in get_maps(outputs)), [meta])
    iou = 41 / 81  # with the last row and column counted in
    assert result.scores[:3].tolist() == pytest.approx(
        [0.9, 0.7, 0.8 * math.exp(-(iou**2) / 0.5)]
    )
    assert result.bboxes[:3].tolist() == [
        [0, 0, 60, 48],
        [100, 8, 128, 28],
        [20, 0, 80, 48],
    ]


def test_flip_test_averages_scores_and_sizes_but_not_offsets(monkeypatch):
    model = build_model(build_model_config(), 3)
    image = torch.randn(1, 3, SIDE, SIDE)
    head_inputs = []
    monkeypatch.setattr(
        model.bbox_head,
        'predict_by_feat',
        lambda *maps: head_inputs.extend(maps) or [build_instances([])],
    )
    with torch.no_grad():
        model.predict(image, build_samples([[]]))
        (logits,), (sizes,), (offsets,) = model(image)
        (flipped,), (flipped_sizes,), _ = model(image.flip(3))
    expected_scores = (logits.sigmoid() + flipped.sigmoid().flip(3)) / 2
    assert_close(head_inputs[0][0].sigmoid(), expected_scores)
    assert_close(head_inputs[1][0], (sizes + flipped_sizes.flip(3)) / 2)
    assert_close(head_inputs[2][0], offsets)


def test_outputs_are_float32_under_autocast():
    model = build_model(build_model_config(), 3)
    with torch.autocast('cpu', torch.bfloat16):
        (logits,), _, _ = model(torch.randn(1, 3, SIDE, SIDE))
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())
