"""The terms of the method `auto`, compared with analytic values."""

import itertools
import math

import pytest
import torch
from helpers import (
    SIDE,
    STOCK,
    build_box_batch,
    build_detector,
    build_samples,
    build_teacher_outputs,
)
from term_helpers import start_step
from torch.testing import assert_close

from mmdet_cl.models import (
    HeadOutputs,
    SoftDistillationTerm,
    StepData,
    TermInputs,
)
from mmdet_cl.models.terms import (
    replay,
    small_step,
    soft_distillation,
    synthesis,
)

LABELS = [[(8, 8, 40, 48, 3), (30, 20, 60, 60, 3)], [(4, 4, 30, 30, 3)]]


@pytest.fixture(autouse=True)
def _make_every_class_rare(monkeypatch):
    """Force synthesis, since random weights detect objects everywhere."""
    monkeypatch.setattr(replay, 'RARE_CLASS_THR', math.inf)


def build_outputs(scores, sizes):
    """Build outputs of two cells from per-class ``scores`` and ``sizes``."""
    logits = torch.tensor(scores).logit().view(1, -1, 1, 2)
    wh = torch.tensor([sizes, sizes]).view(1, 2, 1, 2)
    return HeadOutputs([logits], dict(wh=[wh]), {}, [{}])


TEACHER = build_outputs([[0.8, 0.4]], [2.0, 6.0])
STUDENT = build_outputs([[0.5, 0.4], [0.5, 0.1]], [3.0, 8.0])


def start_auto(family, precision='float32'):
    return start_step(
        family, 'auto', build_detector(family), precision=precision
    )


def preview_replay(model, num_train_images=16, labels=LABELS):
    """Fill the cache of ``model``'s replay term, and return the term."""
    batch = torch.randn(2, 3, SIDE, SIDE), build_samples(labels)
    data = StepData(lambda *_: itertools.repeat(batch), 8, num_train_images)
    model.terms['replay'].preview(model.pair, data)
    return model.terms['replay']


def build_term_inputs(model):
    empty = build_box_batch([[]])
    return TermInputs(
        model.pair.adapter, STUDENT, TEACHER, empty, empty, 'a', 'b'
    )


# The std of 2, 6, 2, 6, or the decayed 1 / loss_weight if that is larger.
@pytest.mark.parametrize(
    'loss_weight, iteration, std',
    [(1, 0, math.sqrt(16 / 3)), (0.1, 0, 10), (0.1, 6, 4)],
)
def test_soft_distillation_matches_its_formula(loss_weight, iteration, std):
    model = start_auto('centernet')
    model.pair.adapter.head.loss_wh.loss_weight = loss_weight
    inputs = build_term_inputs(model)._replace(
        iteration=iteration, max_iters=10
    )
    losses = SoftDistillationTerm(correct=False)(inputs)
    divergence = 0.8 * math.log(0.8 / 0.5) + 0.2 * math.log(0.2 / 0.5)
    assert {key: x.item() for key, x in losses.items()} == pytest.approx(
        dict(
            loss_scores=8 * divergence / 1.2,
            loss_logits=0.3 * math.log(4) / 2,
            loss_wh=(0.64 * 1 + 0.16 * 2) / 0.8 / std,
        )
    )


@pytest.mark.parametrize(
    'source, weights', [('synthesized', (1, 1)), ('unlabelled', (0.9, 0.8))]
)
def test_replay_penalizes_new_class_scores_on_old_objects(
    monkeypatch, source, weights
):
    model = start_auto('centernet')
    term = preview_replay(model)
    term.sources = {source: term.sources['synthesized']}
    teacher = build_outputs([[0.9, 0.8]], [2.0, 6.0])
    monkeypatch.setattr(model.pair, 'run_necks', lambda *_: (STUDENT, teacher))
    focal_loss = -weights[0] * 0.25 * math.log(0.5)
    focal_loss -= weights[1] * 0.01 * math.log(0.9)
    assert term.compute(build_term_inputs(model))[
        'loss_classes'
    ] == pytest.approx(2 * focal_loss / (0.81 + 0.64))


@pytest.mark.parametrize('family', [*STOCK, 'centernet', 'stock-centernet'])
def test_backward_is_finite_and_leaves_the_teacher_unchanged(family):
    model = start_auto(family)
    teacher = model.pair.teacher.model
    before = {key: x.clone() for key, x in teacher.state_dict().items()}
    preview_replay(model)
    losses = model.loss(torch.randn(2, 3, SIDE, SIDE), build_samples(LABELS))
    part = 'scores' if family.endswith('rcnn') else 'classes'
    assert losses[f'replay.loss_{part}'] > 0
    model.parse_losses(losses)[0].backward()
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad.isfinite().all(), key
    assert_close(dict(teacher.state_dict()), before, atol=0, rtol=0)
    assert not any(part.training for part in teacher.modules())
    assert all(x.grad is None for x in teacher.parameters())


@pytest.mark.parametrize('family', ['centernet', 'gfl', 'faster-rcnn'])
def test_bfloat16_gives_finite_float32_losses(family):
    model = start_auto(family, 'bfloat16')
    preview_replay(model)
    losses = model.loss(torch.randn(2, 3, SIDE, SIDE), build_samples(LABELS))
    assert {x.dtype for x in losses.values()} == {torch.float32}
    assert model.parse_losses(losses)[0].isfinite()


def test_replay_uses_one_source_per_iteration(monkeypatch):
    model = start_auto('centernet')
    term = preview_replay(model)
    batch = term.sources['synthesized'][0]
    term.sources = {name: [batch._replace(metas=name)] for name in 'ab'}
    sources = []

    def record_source(features, metas):
        sources.append(metas)
        return STUDENT, STUDENT._replace(logits=TEACHER.logits)

    monkeypatch.setattr(model.pair, 'run_necks', record_source)
    for iteration in (0, 1, 1, 2):
        term(build_term_inputs(model)._replace(iteration=iteration))
    assert sources == ['a', 'b', 'b', 'a']


def test_replay_does_not_update_batch_norm_statistics():
    model = start_auto('centernet')
    term = preview_replay(model)
    inputs = model.pair.build_term_inputs(
        torch.randn(2, 3, SIDE, SIDE), build_samples(LABELS)
    )
    before = [x.clone() for x in model.buffers()]
    term(inputs)
    assert_close(list(model.buffers()), before, atol=0, rtol=0)
    assert all(part.training for part in model.neck.modules())


def test_synthesized_labels_are_balanced():
    model = start_auto('centernet')
    term = preview_replay(
        model, 64, [[(8, 8, 40, 48, 3)], [(4, 4, 30, 30, 3)]]
    )
    labels = torch.cat([x.boxes.labels for x in term.sources['synthesized']])
    assert sorted(labels.bincount().tolist()) == [2, 3, 3]


@pytest.mark.parametrize(
    'num_images, max_bytes, num_batches',
    [(48, 2**30, 3), (10**6, 2**30, 24), (48, 9, 1)],
)
def test_synthesis_is_bounded_by_images_classes_and_memory(
    monkeypatch, num_images, max_bytes, num_batches
):
    monkeypatch.setattr(replay, '_MAX_BYTES', max_bytes)
    monkeypatch.setattr(synthesis, '_NUM_STEPS', 0)
    model = start_auto('centernet')
    preview_replay(model, num_images)
    assert len(model.terms['replay'].sources['synthesized']) == num_batches


def test_old_class_targets_are_capped_inside_new_objects():
    detections = [
        (8, 8, 40, 44, 0, 0.9),  # the new object
        (16, 12, 24, 20, 1, 0.8),  # a small old object inside it
        (44, 44, 60, 60, 0, 0.7),  # a labelled old object
        (8, 8, 40, 44, 2, 0.4),  # the new object, as an absent class
    ]
    teacher = build_teacher_outputs([detections, detections], 3)
    truth = build_box_batch([[(8, 8, 40, 48, 3), (44, 44, 60, 60, 0)], []])
    inputs = TermInputs(
        start_auto('centernet').pair.adapter,
        None,
        teacher,
        truth,
        truth,
        'abc',
        'd',
    )
    before = teacher.logits[0].sigmoid()
    (after,) = soft_distillation._cap_false_positives(inputs, [before])
    assert (after != before).nonzero().tolist() == [[0, 0, 6, 6]]
    assert after[0, 0, 6, 6] == pytest.approx(0.1)


@pytest.mark.parametrize('family', ['retinanet', 'yolov2'])
def test_losses_are_finite_without_teacher_detections(family):
    model = start_auto(family)
    weights = model.pair.teacher.model.state_dict()
    for key in weights:
        if key.endswith(('retina_cls.bias', 'conv_obj.bias')):
            weights[key].fill_(-100)
    inputs = model.pair.build_term_inputs(
        torch.randn(2, 3, SIDE, SIDE), build_samples(LABELS)
    )
    assert model.pair.adapter.decode(inputs.teacher, 50)[2].shape == (2, 0)
    assert all(x.isfinite() for x in model.terms['distill'](inputs).values())


def replace_labels(teacher, batch, labels, precision):
    return batch._replace(boxes=batch.boxes._replace(labels=labels))


@pytest.mark.parametrize(
    'detections, rare_classes',
    [
        ([], {0, 1, 2}),
        ([(44, 2, 60, 16, 0, 0.9)], {1, 2}),
        ([(44, 2, 60, 16, 0, 0.4), (10, 10, 38, 40, 1, 0.9)], {0, 1, 2}),
        ([(44, 8 * i, 60, 8 * i + 6, i, 0.9) for i in range(3)], set()),
    ],
    ids=['none', 'one', 'low score or new object', 'all'],
)
def test_only_rare_classes_are_synthesized(
    monkeypatch, detections, rare_classes
):
    model = start_auto('centernet')
    outputs = build_teacher_outputs([detections, []], 3)
    monkeypatch.setattr(replay, 'RARE_CLASS_THR', 0.25)
    monkeypatch.setattr(
        model.pair.teacher.adapter, 'forward', lambda *_: outputs
    )
    monkeypatch.setattr(replay, 'synthesize_features', replace_labels)
    term = preview_replay(model)
    batches = term.sources.get('synthesized', [])
    assert {
        i for x in batches for i in x.boxes.labels.tolist()
    } == rare_classes
    if not rare_classes:
        assert term(build_term_inputs(model)) == {}


def test_large_images_are_scaled_down_with_their_boxes():
    batch = synthesis.encode_batch(
        start_auto('centernet').pair.teacher,
        torch.randn(1, 3, 96, 1024),
        build_samples([[(100, 30, 200, 60, 3)]]),
        'float32',
    )
    assert batch.metas[0]['batch_input_shape'] == (64, 512)
    assert batch.features[0].shape[2:] == (16, 128)
    assert batch.boxes.bboxes.tolist() == [pytest.approx([50, 20, 100, 40])]


def test_synthesis_aims_at_the_confused_class(monkeypatch):
    model = start_auto('centernet')
    # One of the three new objects is taken for class 1, at a score of 0.9.
    outputs = build_teacher_outputs([[(8, 8, 40, 48, 1, 0.9)], []], 3)
    monkeypatch.setattr(
        model.pair.teacher.adapter, 'forward', lambda *_: outputs
    )
    monkeypatch.setattr(replay, 'synthesize_features', replace_labels)
    model.terms['replay'].confused_share = 0.75
    term = preview_replay(model, 10**6)
    labels = torch.cat([x.boxes.labels for x in term.sources['synthesized']])
    shares = torch.tensor([0.7 / 3, 0.3 + 0.7 / 3, 0.7 / 3])
    assert_close(
        labels.bincount().float(), len(labels) * shares, atol=1, rtol=0
    )


@pytest.mark.parametrize(
    'num_images, rare_thr, scale',
    [
        (50, math.inf, 0.1),
        (200, math.inf, 0.25),
        (400, math.inf, 1),
        (50, 0, 1),
    ],
)
def test_small_steps_are_scaled(monkeypatch, num_images, rare_thr, scale):
    monkeypatch.setattr(small_step, 'RARE_CLASS_THR', rare_thr)
    monkeypatch.setattr(small_step, 'NUM_COUNTED_IMAGES', 1)
    model = start_auto('centernet')
    term = model.terms['small_step']
    batch = torch.randn(2, 3, SIDE, SIDE), build_samples(LABELS)
    data = StepData(lambda *_: itertools.repeat(batch), 8, 16, {}, num_images)
    term.preview(model.pair, data)
    shared, rows = (model.bbox_head.heatmap_head[i].bias for i in (0, 2))
    before = shared.detach().clone(), rows.detach().clone()
    for _ in range(2):
        shared.data += 1
        rows.data += 1
        term.after_update()
    assert_close(shared.data, before[0] + 2 * scale)
    old_change = 2.0 * (scale == 1)
    assert_close(rows.data - before[1], torch.tensor([old_change] * 3 + [2]))
    assert model.train().neck.merge_convs[0].bn.training == (scale == 1)
