"""YOLOv2's layers and loss, against independently computed values."""

import math

import numpy as np
import pytest
import torch
from helpers import SIDE, build_samples
from hypothesis import given
from hypothesis import strategies as st
from mmengine.logging import MessageHub
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.models import BatchSquareResize, PassthroughNeck, YOLOv2Head
from mmdet_cl.models.necks.passthrough_neck import apply_darknet_reorg

ANCHORS = [(16, 24), (48, 32)]
ANIMALS = dict(children=dict(animal=['cat', 'dog'], vehicle=['bus']))


def build_head(**options):
    return YOLOv2Head(3, 4, ANCHORS, **options)


def create_outputs(model, batch, fill=None):
    """Return outputs on a 2x2 grid, as leaf tensors."""
    outs = [x.detach() for (x,) in model.eval()([torch.zeros(batch, 4, 2, 2)])]
    for x in outs:
        x.normal_() if fill is None else x.fill_(fill)
    return [x.requires_grad_() for x in outs]


def compute_loss(model, outs, images, labels=()):
    batch = build_samples(images)
    for i, names in dict(labels).items():
        batch[i].set_metainfo(dict(image_labels=names))
    return model.loss_by_feat(
        *([x] for x in outs),
        [sample.gt_instances for sample in batch],
        [sample.metainfo for sample in batch],
    )


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def compute_iou(a, b):
    """Return the IoU of boxes as (centre x, centre y, width, height)."""
    sides = [
        max(
            min(a[i] + a[i + 2] / 2, b[i] + b[i + 2] / 2)
            - max(a[i] - a[i + 2] / 2, b[i] - b[i + 2] / 2),
            0,
        )
        for i in (0, 1)
    ]
    return math.prod(sides) / (a[2] * a[3] + b[2] * b[3] - math.prod(sides))


def compute_reference_loss(outs, images, in_warmup):
    """Return the loss by darknet's loops, in units of cells."""
    cls, reg, obj = (
        x.detach().double().unflatten(1, (2, -1)).numpy() for x in outs
    )
    anchors = np.array(ANCHORS) / 32
    total = 0
    for b, rows in enumerate(images):
        gt_boxes = [
            (
                np.array([x1 + x2, y1 + y2, 2 * (x2 - x1), 2 * (y2 - y1)])
                / 64,
                k,
            )
            for x1, y1, x2, y2, k in rows
        ]
        assignments = {}
        for box, label in gt_boxes:
            shape_ious = [
                compute_iou((0, 0, *box[2:]), (0, 0, *x)) for x in anchors
            ]
            predictor = (np.argmax(shape_ious), int(box[1]), int(box[0]))
            assignments.setdefault(predictor, (box, label))
        for a, j, i in np.ndindex(2, 2, 2):
            tx, ty, tw, th = reg[b, a, :, j, i]
            x, y, o = map(sigmoid, (tx, ty, obj[b, a, 0, j, i]))
            pred_box = (i + x, j + y, *anchors[a] * np.exp([tw, th]))
            if (a, j, i) not in assignments:
                if all(
                    compute_iou(pred_box, box) <= 0.6 for box, _ in gt_boxes
                ):
                    total += o**2 / 2
                prior_error = (x - 0.5) ** 2 + (y - 0.5) ** 2 + tw**2 + th**2
                total += in_warmup * 0.01 * prior_error / 2
                continue
            box, label = assignments[a, j, i]
            target = [box[0] - i, box[1] - j, *np.log(box[2:] / anchors[a])]
            error = np.square(np.subtract([x, y, tw, th], target)).sum()
            total += (2 - box[2] * box[3] / 4) * error / 2
            total += 5 * (o - compute_iou(pred_box, box)) ** 2 / 2
            logits = cls[b, a, :, j, i]
            total += np.log(np.exp(logits).sum()) - logits[label]
    return total / len(images)


spans = st.lists(
    st.integers(0, SIDE), min_size=2, max_size=2, unique=True
).map(sorted)
boxes = st.builds(
    lambda x, y, k: (x[0], y[0], x[1], y[1], k),
    spans,
    spans,
    st.integers(0, 2),
)


@given(
    st.lists(st.lists(boxes, max_size=5), min_size=1, max_size=3),
    st.booleans(),
)
def test_region_loss_matches_darknet(images, in_warmup):
    model = build_head()
    model.seen.fill_(12799 if in_warmup else 12800)
    outs = create_outputs(model, len(images))
    total = sum(compute_loss(model, outs, images).values())
    expected = compute_reference_loss(outs, images, in_warmup)
    assert total.item() == pytest.approx(expected, rel=1e-4)


def test_region_loss_of_single_box():
    model = build_head()
    # Anchor 1 of the lower right cell, at half its width: the IoU is 0.5.
    losses = compute_loss(
        model, create_outputs(model, 1, 0.0), [[(36, 32, 60, 64, 2)]]
    )
    model = build_head(loss_region=dict(rescore=False))
    assert losses['loss_cls'].item() == pytest.approx(math.log(3))
    assert losses['loss_bbox'].item() == pytest.approx(
        (2 - 24 * 32 / 64**2) * (math.log(1.5) ** 2 + math.log(4 / 3) ** 2) / 2
    )
    assert losses['loss_noobj'].item() == pytest.approx(7 * 0.25 / 2)
    assert losses['loss_obj'].item() == pytest.approx(0)
    losses = compute_loss(
        model, create_outputs(model, 1, 0.0), [[(36, 32, 60, 64, 2)]]
    )
    assert losses['loss_obj'].item() == pytest.approx(5 * 0.25 / 2)


def test_image_counter_increases_only_in_training():
    model = build_head()
    model([torch.zeros(3, 4, 2, 2)])
    model.eval()([torch.zeros(5, 4, 2, 2)])
    assert model.state_dict()['seen'] == 3


@pytest.mark.parametrize('background', [False, True])
def test_image_label_trains_only_its_best_predictor(background):
    model = build_head(
        tree=ANIMALS,
        classes=['cat', 'dog', 'bus'],
        loss_region=dict(image_label_background=background),
    )
    cls, reg, obj = outs = create_outputs(model, 1, 0.0)
    # The top predictor is a vehicle, so the dog is assigned to the second.
    obj.data[0, 0, 0, 0], cls.data[0, 4, 0, 0] = 5, 9
    obj.data[0, 1, 1, 0] = 2
    losses = compute_loss(model, outs, [[]], {0: [1]})
    assert losses['loss_cls'].item() == pytest.approx(math.log(4))
    sum(losses.values()).backward()
    # Of anchor 1: cat, dog, bus, animal and vehicle.
    assert cls.grad[0, 5:, 1, 0].tolist() == [0.5, -0.5, 0, -0.5, 0.5]
    assert cls.grad.count_nonzero() == 4 and not reg.grad.any()
    assert obj.grad[0, 1, 1, 0] == 0
    assert obj.grad.count_nonzero() == (7 if background else 0)


@pytest.mark.parametrize('trust_parent, anchor', [(True, 1), (False, 0)])
def test_parent_probability_affects_image_label_assignment(
    trust_parent, anchor
):
    model = build_head(
        tree=ANIMALS,
        classes=['cat', 'dog', 'bus'],
        loss_region=dict(trust_parent=trust_parent),
    )
    cls, _, obj = outs = create_outputs(model, 1, 0.0)
    # A dog with objectness 0.12, and a cat with 0.5.
    obj.data.fill_(-9)[0, :, 0, 0] = torch.tensor([-2, 0])
    cls.data[0, [1, 5], 0, 0] = 4
    compute_loss(model, outs, [[]], {0: [1]})['loss_cls'].backward()
    assert set((cls.grad.nonzero()[:, 1] // 5).tolist()) == {anchor}


def predict_image(model, outs, **cfg):
    metas = [sample.metainfo for sample in build_samples([[]])]
    with torch.no_grad():
        return model.predict_by_feat(*([x] for x in outs), metas, cfg)[0]


def test_box_is_decoded_from_cell_and_anchor():
    model = build_head()
    cls, reg, obj = outs = create_outputs(model, 1, 0.0)
    obj.data.fill_(-20)[0, 0, 1, 0] = 0
    cls.data[0, :3, 1, 0] = torch.tensor([1, 1, 6]).log()
    reg.data[0, :4, 1, 0] = torch.tensor([3, 1, 2, 0.5]).log()
    result = predict_image(model, outs)
    assert result.labels[0] == 2
    assert_close(result.scores, torch.tensor([0.375, 0.0625, 0.0625]))
    assert_close(result.bboxes[0], torch.tensor([8.0, 42, 40, 54]))


@pytest.mark.parametrize(
    'threshold, name', [(0.4, 'dog'), (0.5, 'animal'), (0.9, 'animal')]
)
def test_tree_descent_stops_at_threshold(threshold, name):
    model = build_head(tree=ANIMALS, classes=['cat', 'dog', 'bus'])
    cls, _, obj = outs = create_outputs(model, 1, 0.0)
    obj.data.fill_(-20)[0, 0, 0, 0] = 0
    # An animal with 0.75, and so a dog with 0.45.
    cls.data[0, :5, 0, 0] = torch.tensor([2, 3, 1, 3, 1]).log()
    result = predict_image(model, outs, tree_thr=threshold)
    assert (result.label_names, result.scores.tolist()) == ([name], [0.5])
    assert_close(
        predict_image(model, outs).scores, torch.tensor([0.225, 0.15, 0.125])
    )


def test_unknown_test_cfg_key_is_rejected():
    with pytest.raises(InputError, match="Did you mean 'tree_thr'"):
        build_head(test_cfg=dict(tree_thresh=0.5))


def test_darknet_reorg_order():
    out = apply_darknet_reorg(torch.arange(16).view(1, 4, 2, 2))
    assert out.flatten().tolist() == [
        0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15,
    ]  # fmt: skip


def test_passthrough_order_is_loaded_from_state_dict():
    first, second = (PassthroughNeck((4, 4), 4, 4).eval() for _ in range(2))
    inputs = torch.randn(1, 4, 4, 4), torch.randn(1, 4, 2, 2)
    weights = first.state_dict()
    second.load_state_dict(weights)
    assert_close(second(inputs), first(inputs))
    second.load_state_dict(dict(weights, darknet_order=torch.tensor(True)))
    assert not torch.allclose(second(inputs)[0], first(inputs)[0])


def test_input_size_depends_only_on_iteration():
    def get_side(resize, iteration):
        MessageHub.get_current_instance().update_info('iter', iteration)
        batch = build_samples([[(0, 16, 32, 64, 0)]])
        images, (sample,) = resize(torch.zeros(1, 1, SIDE, SIDE), batch)
        n = images.size(2)
        assert sample.batch_input_shape == images.shape[2:] == (n, n)
        assert sample.gt_instances.bboxes.tolist() == [[0, n / 4, n / 2, n]]
        return n

    resize = BatchSquareResize((320, 608))
    sides = [get_side(resize, i) for i in range(600)]
    assert set(sides) == set(range(320, 609, 32))
    assert all(x == sides[i - i % 10] for i, x in enumerate(sides))
    assert get_side(BatchSquareResize((320, 608)), 347) == sides[347]
