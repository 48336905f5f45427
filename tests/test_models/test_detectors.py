"""Every supported detector, through its adapter."""

import math

import pytest
import torch
from helpers import (
    MMDET,
    ROOT,
    SIDE,
    STOCK,
    build_model,
    build_model_config,
    build_samples,
)
from mmdet.registry import TASK_UTILS
from mmengine.config import Config
from term_helpers import build_wrapper, start_step
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.models import (
    build_adapter,
    expand_class_weights,
    get_adapter_class,
)

RCNNS = ('faster-rcnn', 'cascade-rcnn')
LABELS = [[(8, 8, 40, 48, 3)], []]
METAS = [sample.metainfo for sample in build_samples(LABELS)]
for_each_family = pytest.mark.parametrize('family', [*STOCK, 'yolov2'])


def build_random_model(family, classes=3):
    """Build a model whose scores vary by location and are not all low."""
    model = build_model(build_model_config(family), classes)
    weights = model.state_dict()
    for key in build_adapter(model).class_rows():
        if 'reg' not in key:
            weights[key].normal_(std=weights[key][0].numel() ** -0.5)
    if family == 'gfl':  # or all boxes cover the image, and NMS keeps three
        model.bbox_head.gfl_reg.bias.data = -torch.arange(17.0).repeat(4)
    return model


def build_expanded_model(family, old, classes='abcd'):
    model = build_model(build_model_config(family), len(classes))
    expand_class_weights(
        build_adapter(model), classes, old.state_dict(), 'abc'
    )
    return model


def start_frozen_bn_step(family, method, old_model, precision='float32'):
    """Start a step in which the student's outputs equal the teacher's."""
    model = start_step(family, method, old_model, precision=precision)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.eval()
    return model


@pytest.fixture
def images():
    return torch.randn(2, 3, SIDE, SIDE)


@for_each_family
@torch.no_grad()
def test_expansion_preserves_old_logits(family, images):
    old = build_random_model(family)
    new = build_expanded_model(family, old, 'cxab')
    before = build_adapter(old).forward(old.extract_feat(images), METAS)
    after = build_adapter(new).forward_train(
        new.extract_feat(images), METAS, before
    )
    assert before.logits and before.logits[0].std() > 0.01
    for expected, actual in zip(before.logits, after.logits, strict=True):
        assert_close(actual[:, [2, 3, 0]], expected, atol=1e-5, rtol=1e-5)
        assert actual[:, 1].sigmoid().max() < 0.0101


@for_each_family
@torch.no_grad()
def test_expansion_preserves_detections(family, images):
    old = build_random_model(family)
    before, after = (
        model.predict(images, build_samples(LABELS))[0].pred_instances
        for model in (old, build_expanded_model(family, old))
    )
    assert len(before) >= 5
    # Tied scores have no defined order, so match by label and box.
    for expected, candidates in ((before[:5], after), (after[:5], before)):
        errors = (expected.bboxes[:, None] - candidates.bboxes).abs().amax(2)
        matches = (errors <= 1e-3) & (
            expected.labels[:, None] == candidates.labels
        )
        # A softmax gives the new class 1% of the background's probability.
        matches &= expected.scores[:, None].isclose(
            candidates.scores, atol=1e-5, rtol=0.01
        )
        assert matches.any(dim=1).tolist() == [True] * 5


@for_each_family
@torch.no_grad()
def test_decoded_teacher_boxes_equal_its_predictions(family, images):
    old = build_random_model(family)
    model = start_frozen_bn_step(family, 'gt-prime', old)
    inputs = model.pair.build_term_inputs(images, build_samples(LABELS))
    bboxes, labels, scores = inputs.adapter.decode(inputs.teacher, 3)
    predictions = old.predict(images, build_samples(LABELS), rescale=False)
    for i, sample in enumerate(predictions):
        top_detection = sample.pred_instances[0]
        assert labels[i, 0] == top_detection.labels
        assert_close(scores[i, :1], top_detection.scores, atol=1e-4, rtol=0)
        assert_close(
            bboxes[i, :1].clamp(0, SIDE),
            top_detection.bboxes.clamp(0, SIDE),
            atol=0.02,
            rtol=0,
        )


@for_each_family
def test_detection_term_equals_the_stock_loss(family, images):
    stock, model = build_random_model(family, 4), build_wrapper(family, 4)
    model.load_state_dict(stock.state_dict())
    model.start_training('', 'abcd', precision='float32')
    totals = []
    for detector in (model, stock):
        detector.train()
        torch.manual_seed(1)
        losses = detector.loss(images, build_samples(LABELS))
        totals.append(detector.parse_losses(losses)[0])
    assert_close(*totals, atol=0, rtol=1e-3)


@for_each_family
@pytest.mark.parametrize('published', [False, True])
def test_every_parameter_gets_a_finite_gradient(family, published, images):
    name = 'mma' if family in RCNNS else 'erd'
    old = build_random_model(family)
    model = start_frozen_bn_step(
        family, name if published else 'gt-prime', old
    )
    losses = model.loss(images, build_samples(LABELS))
    # The student still equals the teacher, so only MMA's entropy is nonzero.
    for key, value in losses.items():
        if key.startswith(('distill.', 'rpn.')) and 'scores' not in key:
            assert value.item() == pytest.approx(0, abs=1e-3), key
    model.parse_losses(losses)[0].backward()
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad.isfinite().all(), key
    assert any(
        rows.view_by_class(model.get_parameter(key).grad)[:, 3].any()
        for key, rows in model.pair.adapter.class_rows().items()
        if 'cls' in key
    )


@pytest.mark.parametrize(
    'family', ['gfl', 'yolox', 'yolov2', 'faster-rcnn', 'dino']
)
def test_bfloat16_gives_finite_float32_losses(family, images):
    old = build_random_model(family)
    model = start_frozen_bn_step(family, 'gt-prime', old, 'bfloat16')
    losses = model.loss(images, build_samples(LABELS))
    assert {value.dtype for value in losses.values()} == {torch.float32}
    total, _ = model.parse_losses(losses)
    total.backward()
    assert total.isfinite()


@pytest.mark.parametrize('family', ['retinanet', 'rtmdet', 'dino'])
def test_an_old_class_is_trained_only_where_it_is_labelled(family, images):
    old = build_random_model(family)
    model = start_frozen_bn_step(
        family, dict(name='erd', terms=dict(distill=None)), old
    )
    labels = [[(8, 8, 40, 48, 3), (20, 4, 60, 40, 1)], []]
    model.parse_losses(model.loss(images, build_samples(labels)))[0].backward()
    key, rows = next(iter(model.pair.adapter.class_rows().items()))
    gradient = rows.view_by_class(model.get_parameter(key).grad).transpose(
        0, 1
    )
    assert gradient.flatten(1).any(1).tolist() == [False, True, False, True]


def test_yolox_does_not_learn_an_unlabelled_old_object_as_background(images):
    old = build_random_model('yolox')
    inputs = start_frozen_bn_step('yolox', 'erd', old).pair.build_term_inputs(
        images, build_samples([[], []])
    )
    outputs = inputs.student
    for x in (*outputs.logits, *outputs.regression['objectness']):
        x.data.fill_(-20)
    objectness = outputs.regression['objectness'][0].data
    for x, label in enumerate([1, 3]):  # an old object, a false positive
        objectness[0, 0, 0, x] = outputs.logits[0].data[0, label, 0, 0, x] = 0
    masked, unmasked = (
        inputs.adapter.loss(outputs, inputs.truth, inputs.ignored, first_class)
        for first_class in (3, 0)
    )
    assert masked['loss_obj'].item() == pytest.approx(math.log(2), abs=1e-3)
    assert unmasked['loss_obj'].item() == pytest.approx(math.log(4), abs=1e-3)


@pytest.mark.parametrize(
    'path, name',
    [
        ('fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py', 'FastRCNN .* `rpn_head`'),
        ('ld/ld_r18-gflv1-r101_fpn_1x_coco.py', 'needs a teacher'),
    ],
)
def test_unsupported_heads_are_rejected_by_name(path, name):
    model = Config.fromfile(MMDET / 'configs' / path).model
    if 'fast_rcnn' in path:
        model.pop('rpn_head', None)
    with pytest.raises(InputError, match=name):
        get_adapter_class(model).set_num_classes(model, 3)


def test_documented_adapter_supports_a_new_head(images, monkeypatch):
    text = (ROOT / 'docs/research.md').read_text('utf-8')
    exec(text.split('# fovea_adapter.py')[1].split('```')[0], {})
    monkeypatch.setitem(
        STOCK, 'fovea', 'foveabox/fovea_r50_fpn_4xb4-1x_coco.py'
    )
    old = build_random_model('fovea')
    losses = start_frozen_bn_step('fovea', 'gt-prime', old).loss(
        images, build_samples(LABELS)
    )
    TASK_UTILS.module_dict.pop('FoveaHeadAdapter')
    assert losses['gt_prime.kept'] > 0 and losses['det.loss_cls'] > 0
    assert losses['distill.loss_logits'].item() == pytest.approx(0, abs=1e-4)
