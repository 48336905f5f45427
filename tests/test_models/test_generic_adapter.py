"""Detectors without a dedicated adapter."""

import numpy as np
import pytest
import torch
from generic_helpers import (
    GENERIC,
    build_batch,
    build_generic_config,
    build_old_model,
    start_generic_step,
)
from helpers import build_model, build_model_config
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.structures.mask import PolygonMasks
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.config import load_config, resolve_method
from mmdet_cl.config.expansion import select_terms
from mmdet_cl.models import build_adapter, expand_class_weights
from mmdet_cl.models.adapters import ClassRows, GenericAdapter, has_adapter
from mmdet_cl.models.adapters.base import NEW_CLASS_BIAS
from mmdet_cl.models.adapters.class_layout import predict_unscaled
from mmdet_cl.models.teacher import build_adapted_model
from mmdet_cl.models.weight_expansion import _remap_rows

LABELS = [[(8, 8, 60, 70, 3)], []]
GT_PRIME = dict(
    name='gt-prime',
    terms=dict(gt_prime=dict(assigner=dict(score_thr=0.05, max_per_img=4))),
)


@pytest.fixture(autouse=True)
def set_epoch():
    MessageHub.get_current_instance().update_info('epoch', 0)  # TOOD reads it


@pytest.mark.parametrize(
    'name, key, expected',
    [
        (
            'ssd',
            'bbox_head.cls_convs.0.1.bias',
            ClassRows(NEW_CLASS_BIAS, groups=6, background=True),
        ),
        (
            'yolov3',
            'bbox_head.convs_pred.2.bias',
            ClassRows(NEW_CLASS_BIAS, groups=3, leading=5),
        ),
        ('detr', 'bbox_head.fc_cls.weight', ClassRows(0, background=True)),
        (
            'mask-rcnn',
            'roi_head.bbox_head.fc_reg.bias',
            ClassRows(0, width=4, from_mean=True),
        ),
        (
            'mask-rcnn',
            'roi_head.mask_head.conv_logits.bias',
            ClassRows(0, from_mean=True),
        ),
    ],
)
def test_inferred_layouts(name, key, expected):
    adapter = build_adapted_model(build_generic_config(name), 'abcde')
    assert adapter.class_rows()[key] == expected


@pytest.mark.parametrize('family', ['retinanet', 'yolox', 'dino'])
def test_inferred_layouts_equal_those_of_dedicated_adapters(family):
    cfg = build_model_config(family)
    model = build_model(cfg, 4)
    inferred, expected = (
        {k: x._replace(from_mean=False) for k, x in y.class_rows().items()}
        for y in (GenericAdapter(model, cfg), build_adapter(model))
    )
    assert inferred == expected


@pytest.mark.parametrize(
    'rows, source, expected',
    [
        (  # two anchors of [box, a, b] become [box, b, new, a]
            ClassRows(-9, groups=2, leading=1),
            [1, 2, 3, 4, 5, 6],
            [1, 3, -9, 2, 4, 6, -9, 5],
        ),
        (  # two anchors of [a, b, background]
            ClassRows(-9, groups=2, background=True),
            [1, 2, 3, 4, 5, 6],
            [2, -6, 1, 3, 5, -3, 4, 6],
        ),
        (
            ClassRows(0, width=2, from_mean=True),
            [1, 2, 5, 8],
            [5, 8, 3, 5, 1, 2],
        ),
    ],
)
def test_rows_are_moved_and_initialized(rows, source, expected):
    source = torch.tensor(source, dtype=torch.float32)
    result = _remap_rows(source, torch.empty(len(expected)), rows, [2, 0])
    assert result.tolist() == expected


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.builds(
        ClassRows,
        st.just(-1),
        groups=st.integers(1, 3),
        width=st.integers(1, 3),
        leading=st.integers(0, 5),
        trailing=st.integers(0, 2),
        background=st.just(False),
        from_mean=st.just(False),
    ),
    st.permutations(range(4)),
)
def test_growth_keeps_every_old_row_once(rows, order):
    source = torch.arange(float(rows.count_rows(3)))
    target = torch.empty(rows.count_rows(4))
    result = _remap_rows(source, target, rows, order[:3])
    assert result[result >= 0].sort().values.tolist() == source.tolist()
    assert (rows.view_by_class(result)[:, order[3]] == -1).all()


@pytest.mark.parametrize('name', GENERIC)
def test_growth_keeps_detections_and_gt_prime_trains(name):
    cfg = build_generic_config(name)
    old = build_old_model(cfg)
    model = start_generic_step(cfg, old, GT_PRIME, 'cabd')
    images, samples = build_batch(LABELS)
    with torch.no_grad():
        model.eval()
        before, after = (
            predict_unscaled(x, images[:1], [samples[0].metainfo])[0]
            for x in (old, model)
        )
    assert len(before) >= 3
    assert not (after.scores[after.labels == 3] > 0.0101).any()
    # A softmax gives the new class 1% of the background's probability.
    assert_close(
        after.scores.topk(3).values,
        before.scores.topk(3).values,
        rtol=0.01,
        atol=0,
    )
    top = before[int(before.scores.argmax())]
    matches = (after.bboxes - top.bboxes).abs().amax(dim=1) < 1e-2
    matches &= after.labels == (top.labels + 1) % 3  # abc -> cabd
    assert matches.any()
    if 'masks' in top:
        assert (after.masks[matches][0] == top.masks[0]).all()

    losses = model.train().loss(images, samples)
    assert losses['gt_prime.kept'] > 0
    model.parse_losses(losses)[0].backward()
    parameters = dict(model.named_parameters())
    assert all(
        x.grad.isfinite().all()
        for x in model.parameters()
        if x.grad is not None
    )
    layouts = build_adapter(model.student, cfg).class_rows()
    assert any(
        rows.view_by_class(parameters[key].grad)[:, 3].any()
        for key, rows in layouts.items()
        if rows.fill and key in parameters
    )


@pytest.mark.parametrize(
    'name, mistake',
    [
        ('yolov3', dict(leading=0, trailing=5)),
        ('yolov3', dict(groups=1, width=3, leading=15)),
        ('detr', dict(background=False, leading=1)),
        ('mask-rcnn', dict(groups=4, width=1)),
    ],
)
def test_wrong_layout_is_detected(name, mistake):
    cfg = build_generic_config(name)
    adapter = build_adapter(build_old_model(cfg), cfg)
    layouts = adapter.class_rows()
    for key in layouts:
        if name != 'mask-rcnn' or 'fc_reg' in key:
            layouts[key] = layouts[key]._replace(**mistake)
    weights = adapter.model.state_dict()
    with pytest.raises(InputError, match='in an unknown order'):
        expand_class_weights(adapter, 'bca', weights, 'abc')


def test_finetune_equals_the_stock_loss():
    cfg = build_generic_config('mask-rcnn')
    model = start_generic_step(cfg, build_old_model(cfg), 'finetune')
    images, samples = build_batch(LABELS, with_masks=True)
    totals = []
    for detector in (model, model.student):
        torch.manual_seed(1)
        losses = detector.loss(images, samples)
        totals.append(detector.parse_losses(losses)[0])
    assert losses['loss_mask'] > 0
    assert_close(*totals, atol=0, rtol=1e-4)


@pytest.mark.parametrize('labels', ['boxes', 'bitmaps', 'polygons'])
def test_targets_have_the_masks_of_labels_and_teacher(labels, monkeypatch):
    cfg = build_generic_config('mask-rcnn')
    model = start_generic_step(cfg, build_old_model(cfg), 'gt-prime')
    images, samples = build_batch([[(2, 4, 6, 8, 3)]], 32, labels == 'bitmaps')
    expected = np.zeros((2, 32, 32), np.uint8)
    expected[0, 4:8, 2:6] = np.tri(4) if labels == 'bitmaps' else 1
    if labels == 'polygons':  # the left half of the box
        polygon = np.array([2.0, 4, 4, 4, 4, 8, 2, 8])
        samples[0].gt_instances.masks = PolygonMasks([[polygon]], 32, 32)
        expected[0, :, 4:] = 0
    expected[1, 20:30, 20:30] = np.eye(10)
    # An object; it again under another label; and one with a low score.
    samples[0].pred_instances = InstanceData(
        bboxes=torch.tensor([[20.0, 20, 30, 30]] * 2 + [[0, 20, 9, 30]]),
        labels=torch.tensor([1, 2, 0]),
        scores=torch.tensor([0.9, 0.5, 0.1]),
        masks=torch.from_numpy(expected[[1, 0, 0]]).bool(),
    )
    calls = []
    monkeypatch.setattr(
        model.pair.teacher.model, 'predict', lambda *_: samples
    )
    monkeypatch.setattr(
        model.student, 'loss', lambda _, x: calls.extend(x) or {}
    )
    model.loss(images, samples)
    targets = calls[0].gt_instances
    assert targets.labels.tolist() == [3, 1]
    assert targets.bboxes.tolist() == [[2, 4, 6, 8], [20, 20, 30, 30]]
    np.testing.assert_array_equal(targets.masks.to_ndarray(), expected)


@pytest.mark.parametrize(
    'method',
    [
        'auto',
        'lwf',
        'gt-prime@5',
        'gt-prime-no-labels',
        dict(name='gt-prime', terms=dict(distill=dict(weight=2))),
    ],
)
def test_methods_that_need_logits_refuse_the_model_by_name(method):
    cfg = build_generic_config('mask-rcnn')
    assert not has_adapter(cfg)
    with pytest.raises(InputError, match=r"method '.*logits .* MaskRCNN"):
        select_terms(cfg, resolve_method(method))


def test_tensor_that_grows_along_another_axis_is_refused():
    cfg = build_generic_config(
        'point_rend/point-rend_r50-caffe_fpn_ms-1x_coco'
    )
    with pytest.raises(InputError, match=r'PointRend .*point_head\.fcs'):
        build_adapted_model(cfg, 'ab').class_rows()


def test_softmax_retinanet_gets_the_generic_adapter():
    cfg = load_config('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py').model
    assert has_adapter(cfg)
    cfg.bbox_head.loss_cls = dict(type='CrossEntropyLoss', use_sigmoid=False)
    assert not has_adapter(cfg)


def test_keys_of_early_mmdet_2_are_renamed():
    cfg = build_model_config('fcos')
    old = build_model(cfg, 2).state_dict()
    legacy = {
        key.replace('head.conv_', 'head.fcos_'): tensor
        for key, tensor in old.items()
        if 'num_batches_tracked' not in key
    }
    assert 'bbox_head.fcos_cls.bias' in legacy
    adapter = build_adapted_model(cfg, 'bca')
    expand_class_weights(adapter, 'bca', legacy, 'ab')
    new = adapter.model.state_dict()
    for key in old:
        assert_close(
            new[key][[2, 0]] if 'conv_cls' in key else new[key], old[key]
        )
