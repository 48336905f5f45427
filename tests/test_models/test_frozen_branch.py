import copy

import pytest
import torch
from branch_helpers import build_composite
from helpers import (
    SIDE,
    STOCK,
    build_detector,
    build_model_config,
    build_samples,
)
from mmdet.registry import MODELS
from mmengine.runner.checkpoint import load_state_dict
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.checkpoints import Checkpoint
from mmdet_cl.config.composite import BranchOptions, build_composite_config

OBJECTS = [[(4, 4, 40, 44, 3), (20, 30, 60, 60, 0)], [(8, 8, 56, 50, 4)]]


@torch.no_grad()
def predict(model, images):
    (sample,) = build_samples([[]])
    sample.set_metainfo(dict(border=(0, SIDE, 0, SIDE)))
    return model.eval()(images, [sample], mode='predict')[0].pred_instances


def to_rows(instances):
    columns = instances.bboxes, instances.scores, instances.labels
    return sorted(torch.column_stack(columns).tolist())


def train_steps(model, images):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    model.train()
    for _ in range(2):
        loss, _ = model.parse_losses(
            model.loss(images, build_samples(OBJECTS))
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    'kind, shared',
    [
        *((kind, 'backbone') for kind in (*STOCK, 'centernet', 'yolov2')),
        ('yolox', 'none'),
        ('gfl', 'neck'),
    ],
)
def test_training_changes_no_old_detection(kind, shared):
    model, frozen = build_composite(
        kind, frozen=build_detector(kind), verifier=None
    )
    model.branches[0].share(shared)
    before = copy.deepcopy(model.state_dict())
    images = torch.randn(2, 3, SIDE, SIDE)
    train_steps(model, images)

    changed = {
        '.'.join(key.split('.')[:4])
        for key, tensor in model.state_dict().items()
        if not torch.equal(tensor, before[key])
    }
    assert changed and all(x.startswith('branches.0.') for x in changed)
    assert ('branches.0.detector.backbone' in changed) == (shared == 'none')
    assert ('branches.0.detector.neck' in changed) == (shared != 'neck')
    merged, expected = predict(model, images[:1]), predict(frozen, images[:1])
    assert len(expected) > 0
    assert to_rows(merged[merged.labels < 3]) == to_rows(expected)


def test_loss_is_the_detectors_own_on_the_new_classes():
    model, _ = build_composite()
    images = torch.randn(2, 3, SIDE, SIDE)
    shifted = [[(4, 4, 40, 44, 0)], [(8, 8, 56, 50, 1)]]
    assert_close(
        model.loss(images, build_samples(OBJECTS)),
        model.branches[0].detector.loss(images, build_samples(shifted)),
    )


def test_shared_parts_run_once_and_change_no_result():
    model, _ = build_composite(steps=('abc', 'd', 'ef'), verifier=None)
    for wrapped in model.get_detectors().values():
        wrapped.bbox_head.test_cfg.score_thr = 0
    images = torch.randn(1, 3, SIDE, SIDE)
    expected = predict(model, images)
    assert set(expected.labels.tolist()) >= {3, 4}
    model.branches[0].share('neck')
    model.branches[1].share('backbone')
    calls = []
    model.detector.backbone.register_forward_hook(lambda *x: calls.append(1))
    assert to_rows(predict(model, images)) == to_rows(expected)
    assert len(calls) == 1


@pytest.mark.parametrize('shared', ['none', 'backbone', 'neck'])
def test_state_dict_restores_the_sharing_and_the_verifier(shared):
    (model, _), (loaded, _) = build_composite(), build_composite()
    model.branches[0].share(shared)
    model.verifier.add_classes(
        torch.eye(64)[:4], torch.tensor([3, 3, 4, 4]), torch.arange(4)
    )
    load_state_dict(loaded, model.state_dict(), strict=True)
    assert loaded.branches[0].shared == shared
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_class_layers_are_not_copied_at_an_equal_class_count():
    model, frozen = build_composite(steps=('ab', 'cd'))
    head = model.branches[0].detector.bbox_head
    assert torch.equal(head.gfl_reg.bias, frozen.bbox_head.gfl_reg.bias)
    assert head.gfl_cls.bias.sigmoid().tolist() == pytest.approx([0.01] * 2)


def test_previous_weights_of_another_network_are_rejected():
    model, frozen = build_composite()

    def load_previous_weights(weights, classes='abc'):
        previous = Checkpoint('old.pth', '', weights, tuple(classes), {})
        model.load_previous_weights(previous, 'abcde')

    weights = frozen.state_dict()
    with pytest.raises(InputError, match="old.pth .* also has 'extra'"):
        load_previous_weights(dict(weights, extra=torch.ones(1)))
    weights['bbox_head.gfl_cls.bias'] = torch.ones(7)
    with pytest.raises(InputError, match='old.pth .*gfl_cls.bias'):
        load_previous_weights(weights)
    with pytest.raises(InputError, match='old.pth .*another order'):
        load_previous_weights(frozen.state_dict(), 'bac')


def merge_detections(steps, confidence, monkeypatch, **options):
    """Merge each step's rows of (x1, score, label), of 10-pixel squares."""
    model, _ = build_composite(steps=('ab', 'c', 'd'), **options)

    def to_instances(rows):
        x, scores, labels = torch.tensor(rows).view(-1, 3).T
        bboxes = torch.stack([x, 0 * x, x + 10, 0 * x + 10], dim=1)
        return InstanceData(bboxes=bboxes, scores=scores, labels=labels.long())

    separate = [tuple(map(to_instances, steps))]
    monkeypatch.setattr(model, 'predict_separately', lambda *x: separate)
    factors = torch.tensor(confidence)
    monkeypatch.setattr(
        model.verifier, 'forward', lambda _, x: (x.scores * factors, factors)
    )
    merged = predict(model, torch.zeros(1, 3, SIDE, SIDE))
    return [(x[0], round(x[4], 2), x[5]) for x in to_rows(merged)]


@pytest.mark.parametrize('keep_old_labels', [False, True])
def test_a_verified_object_loses_its_old_label(keep_old_labels, monkeypatch):
    # Replaced; more confident than the verifier; rejected; hardly overlapped.
    old = [(0, 0.7, 0), (0, 0.9, 1), (20, 0.8, 0), (6, 0.7, 1)]
    new = [(1, 0.5, 2), (20, 0.9, 2)]
    merged = merge_detections(
        (old, new, []),
        [0.8, 0.1],
        monkeypatch,
        keep_old_labels=keep_old_labels,
    )
    expected = [
        (0, 0.9, 1),
        (1, 0.4, 2),
        (6, 0.7, 1),
        (20, 0.09, 2),
        (20, 0.8, 0),
    ]
    assert merged == [(0, 0.7, 0)] * keep_old_labels + expected


def test_a_later_branch_replaces_a_label_only_if_nearer(monkeypatch):
    first, second = [(0, 0.3, 2), (20, 0.3, 2)], [(0, 1.0, 3), (20, 1.0, 3)]
    merged = merge_detections(
        ([], first, second), [1, 1, 0.6, 0.4], monkeypatch
    )
    assert merged == [(0, 0.6, 3), (20, 0.3, 2), (20, 0.4, 3)]


def test_a_change_in_place_does_not_reach_other_detectors():
    model, _ = build_composite(steps=('abc', 'd', 'e'), verifier=None)

    def halve_inputs(module, args):
        for feature in args[0]:
            feature.mul_(0.5)

    for wrapped in model.get_detectors().values():
        wrapped.bbox_head.test_cfg.score_thr = 0
        wrapped.neck.register_forward_pre_hook(halve_inputs)
    images = torch.randn(1, 3, SIDE, SIDE)
    expected = predict(model, images)
    for branch in model.branches:
        branch.share('backbone')
    assert to_rows(predict(model, images)) == to_rows(expected)


@pytest.mark.parametrize('kind', ['stock-centernet', 'centernet'])
def test_the_verifier_gets_input_pixels_without_rescale(kind, monkeypatch):
    model, _ = build_composite(kind, frozen=build_detector(kind))
    images, boxes = torch.randn(1, 3, SIDE, SIDE), []

    def record_boxes(image, instances):
        boxes.append(instances.bboxes)
        return instances.scores, torch.zeros_like(instances.scores)

    monkeypatch.setattr(model.verifier, 'forward', record_boxes)
    for rescale in (True, False):
        (sample,) = build_samples([[]])
        sample.set_metainfo(
            dict(
                border=(6, 58, 2, 62), scale_factor=(2, 2), ori_shape=(26, 30)
            )
        )
        with torch.no_grad():
            model.predict(images, [sample], rescale)
    assert len(boxes[1])
    if kind == 'centernet':  # it returns input pixels, and clips on rescaling
        with torch.no_grad():
            ((_, added),) = model.predict_separately(images, [sample], False)
        boxes[0] = added.bboxes
    assert_close(*boxes, atol=1e-4, rtol=0)


def test_a_branch_has_no_class_weights_of_the_old_classes():
    cfg = build_model_config('faster-rcnn')
    cfg.roi_head.bbox_head.num_classes = 3
    cfg.roi_head.bbox_head.loss_cls.class_weight = [2.0, 3.0, 4.0, 0.1]
    model = MODELS.build(
        build_composite_config(cfg, ('abc', 'de'), BranchOptions())
    )
    weights = [
        x.roi_head.bbox_head.loss_cls.class_weight
        for x in model.get_detectors().values()
    ]
    assert weights == [[2.0, 3.0, 4.0, 0.1], [1.0, 1.0, 0.1]]
