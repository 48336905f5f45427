"""ERD and MMA, compared with element-wise implementations of the formulas."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    build_box_batch,
    build_model,
    build_model_config,
    build_samples,
)
from mmdet.structures.bbox import bbox_overlaps

from mmdet_cl import InputError
from mmdet_cl.models import (
    ElasticResponseTerm,
    HeadOutputs,
    RPNDistillationTerm,
    TermInputs,
    UnbiasedDistillationTerm,
    build_adapter,
)
from mmdet_cl.models.adapters.rcnn import _merge_old_into_background


def build_term_inputs(family, student, teacher, new_classes='c'):
    adapter = build_adapter(
        build_model(build_model_config(family), 2 + len(new_classes))
    )
    metas = [sample.metainfo for sample in build_samples([[], []])]
    empty = build_box_batch([[], []])
    student, teacher = (
        HeadOutputs(logits, regression, {}, metas)
        for logits, regression in (student, teacher)
    )
    return TermInputs(
        adapter, student, teacher, empty, empty, ('a', 'b'), tuple(new_classes)
    )


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_mma_cross_entropy_merges_old_classes_into_background():
    # Two old classes, one new and background.
    probabilities = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).repeat(3, 1)
    labels = torch.tensor([3, 2, 1])
    scores, _ = _merge_old_into_background(
        2, None, (probabilities.log() + 5, labels)
    )
    losses = torch.nn.functional.cross_entropy(
        scores, labels, reduction='none'
    )
    assert losses.tolist() == pytest.approx(-np.log([0.7, 0.3, 0.2]), abs=1e-6)


@pytest.mark.parametrize('new_classes, scale', [('c', 1), ('cdefg', 0.5)])
def test_mma_distillation_matches_its_formula(new_classes, scale):
    student_logits, teacher_logits = (
        torch.randn(5, 2 + len(new_classes)),
        torch.randn(5, 2),
    )
    deltas = torch.randn(2, 5, 8)
    values = UnbiasedDistillationTerm()(
        build_term_inputs(
            'faster-rcnn',
            ([student_logits], dict(bbox=[deltas[0]])),
            ([teacher_logits], dict(bbox=[deltas[1]])),
            new_classes,
        )
    )
    entropy = 0
    for z_s, z_t in zip(student_logits.tolist(), teacher_logits.tolist()):
        p, q = softmax(np.array([*z_s, 0])), softmax(np.array([*z_t, 0]))
        entropy -= (q[2] * math.log(p[2:].sum()) + q[:2] @ np.log(p[:2])) / 3
    squared_error = ((deltas[0] - deltas[1]) ** 2).sum().item()
    assert values['loss_scores'].item() == pytest.approx(scale * entropy / 5)
    assert values['loss_bbox'].item() == pytest.approx(
        scale * squared_error / 10
    )


def test_mma_rpn_distillation_matches_its_formula():
    def build_maps(objectness, deltas):
        return [], dict(
            rpn_cls=[torch.tensor(objectness).view(1, 3, 1, 1)],
            rpn_bbox=[
                torch.tensor(deltas).repeat_interleave(4).view(1, 12, 1, 1)
            ],
        )

    values = RPNDistillationTerm()(
        build_term_inputs(
            'faster-rcnn',
            build_maps([0.0, 0.0, 0.0], [0.0, 0.0, 0.0]),
            build_maps([2.0, 0.05, -3.0], [1.0, 2.0, 3.0]),
        )
    )
    assert values['loss_objectness'].item() == pytest.approx(4.0025 / 3)
    assert values['loss_bbox'].item() == pytest.approx(4 / 3)


def test_erd_on_gfl_matches_its_formula():
    sizes = [8, 4, 2, 1, 1]

    def build_maps(classes):
        return (
            [2 * torch.randn(2, classes, 1, n, n) - 3 for n in sizes],
            dict(bbox=[torch.randn(2, 68, n, n) ** 3 for n in sizes]),
        )

    student, teacher = build_maps(3), build_maps(2)
    values = ElasticResponseTerm(iou_thr=0.2)(
        build_term_inputs('gfl', student, teacher)
    )

    locations = [
        (level, y, x)
        for level, n in enumerate(sizes)
        for y, x in np.ndindex(n, n)
    ]
    logits = boxes = num_selected = num_kept = 0
    for i in range(2):
        (z_s, r_s), (z_t, r_t) = (
            (
                np.array(
                    [z[k][i, :2, 0, y, x].tolist() for k, y, x in locations]
                ),
                np.array(
                    [
                        r['bbox'][k][i, :, y, x].tolist()
                        for k, y, x in locations
                    ]
                ),
            )
            for z, r in (student, teacher)
        )
        c, b = sigmoid(z_t).max(axis=1), r_t.max(axis=1)
        logits += ((z_s - z_t)[c > c.mean() + 2 * c.std(ddof=1)] ** 2).mean()
        kept = []
        for j in np.argsort(-c):
            if b[j] <= b.mean() + 2 * b.std(ddof=1):
                continue
            num_selected += 1
            level, y, x = locations[j]
            left, top, right, bottom = softmax(r_t[j].reshape(4, 17)) @ range(
                17
            )
            box = (
                torch.tensor([[x - left, y - top, x + right, y + bottom]])
                * 8
                * 2**level
            )
            label = z_t[j].argmax()
            if any(
                k == label and bbox_overlaps(box, o) > 0.2 for k, o in kept
            ):
                continue
            kept.append((label, box))
            p, q = (softmax(r[j].reshape(4, 17) / 10) for r in (r_t, r_s))
            divergence = 100 / 17 * (p * np.log(p / q)).sum()
            boxes += 0.25 / 4 * sigmoid(z_s[j]).max() * divergence
        num_kept += len(kept)
    assert 0 < num_kept < num_selected
    assert values['loss_logits'].item() == pytest.approx(logits / 2, rel=1e-4)
    assert values['loss_boxes'].item() == pytest.approx(boxes / 2, rel=1e-4)


def test_erd_distils_deltas_only_at_selected_anchors():
    teacher_logits = torch.full((2, 2, 9, 2, 2), -8.0)
    teacher_logits[0, 1, 4, 1, 0] = 0  # the second image has no high response
    student_logits = torch.cat(
        [teacher_logits + 3, teacher_logits[:, :1]], dim=1
    )
    deltas = torch.full((2, 36, 2, 2), 100.0)
    deltas[0, 16:20, 1, 0] = torch.tensor([1.0, -2, 3, 2])
    values = ElasticResponseTerm()(
        build_term_inputs(
            'retinanet',
            ([student_logits], dict(bbox=[deltas])),
            ([teacher_logits], dict(bbox=[0 * deltas])),
        )
    )
    assert values['loss_logits'].item() == pytest.approx(9 / 2)
    assert values['loss_boxes'].item() == pytest.approx(2 / 2)


@pytest.mark.parametrize(
    'term, family, message',
    [
        (ElasticResponseTerm, 'faster-rcnn', 'use mma'),
        (UnbiasedDistillationTerm, 'gfl', 'use erd'),
    ],
)
def test_unsupported_head_error_suggests_the_other_method(
    term, family, message
):
    with pytest.raises(InputError, match=message):
        term()(build_term_inputs(family, ([], {}), ([], {})))
