"""The terms of `merge`, compared with analytic values."""

import itertools
import math

import pytest
import torch
from helpers import SIDE, build_box_batch, build_detector, build_samples
from term_helpers import start_step
from torch.testing import assert_close

from mmdet_cl.models import (
    BackgroundFeatureTerm,
    HeadOutputs,
    RejectionTerm,
    StepData,
    TermInputs,
    WhiteningTerm,
)
from mmdet_cl.models.terms.whitening import compute_damping_matrix


def start_method(**terms):
    terms = dict(det=dict(type='DetectionTerm'), **terms)
    method = dict(name='test', terms=terms)
    return start_step('centernet', method, build_detector('centernet'))


def build_outputs(scores):
    """Return outputs of three 8-pixel cells, from per-class ``scores``."""
    logits = torch.tensor(scores).logit().view(1, -1, 1, 3)
    metas = [dict(batch_input_shape=(8, 24), img_path='a.jpg')]
    return HeadOutputs([logits], {}, {}, metas)


def test_rejection_skips_the_cells_of_new_objects():
    truth = build_box_batch([[(1, 1, 7, 7, 1)]])
    inputs = TermInputs(
        start_method().pair.adapter,
        build_outputs([[0.1, 0.7, 0.4], [0.9, 0.5, 0.2]]),
        build_outputs([[0.9, 0.8, 0.4]]),
        truth,
        build_box_batch([[]]),
        'a',
        'b',
    )
    term = RejectionTerm()
    expected = -(0.8 * math.log(0.5) + 0.4 * math.log(0.8)) / 1.2
    assert term(inputs)['loss_classes'] == pytest.approx(expected)
    assert term(inputs)['loss_peak'] == pytest.approx(-0.5 * math.log(0.5))
    assert term.disagreement['a.jpg'] == pytest.approx(0.5)


def test_features_are_distilled_outside_new_objects():
    def add_features(values):
        neck = [torch.tensor(values).view(1, 1, 1, 3)]
        return build_outputs([[0.5] * 3])._replace(features=dict(neck=neck))

    truth, empty = build_box_batch([[(1, 1, 7, 7, 1)]]), build_box_batch([[]])
    student, teacher = add_features([9.0, 3, 7]), add_features([0.0, 2, 4])
    inputs = TermInputs(None, student, teacher, truth, empty, 'a', 'b')
    # The errors are 1 and 3, and the teacher's variance is 4.
    assert BackgroundFeatureTerm()(inputs)['loss_neck'] == pytest.approx(5 / 4)


def test_damping_shrinks_the_large_eigenvalue():
    # The eigenvalues are 3 along (1, 1) and 0 along (1, -1).
    matrix = compute_damping_matrix(torch.full((2, 2), 1.5), 2 / 3)
    expected = torch.tensor([[5.0, -3], [-3, 5]]) / 8
    assert_close(matrix @ matrix.T, expected)


def test_whitened_descent_is_preconditioned_descent():
    model = start_method(distill=dict(type='SoftDistillationTerm', weight=0))
    batch = torch.randn(1, 3, SIDE, SIDE), build_samples([[(8, 8, 40, 48, 3)]])

    def compute_gradient(weight):
        model.zero_grad()
        model.parse_losses(model.loss(*batch))[0].backward()
        return weight.grad.clone()

    layer, inputs = model.neck.lateral_convs[0].conv, []
    with layer.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        model.eval()
        gradient = compute_gradient(layer.weight).flatten(1)
    rows = inputs[0].detach().movedim(1, -1).flatten(0, 2)
    moments = rows.T @ rows
    identity = torch.eye(len(moments))
    damped = identity + moments / (0.1 * moments.trace() / len(moments))
    before = layer.weight.detach().clone()

    term = WhiteningTerm(damping=0.1, gain=3)
    term.preview(
        model.pair, StepData(lambda *_: itertools.repeat(batch), 1, 1)
    )
    layer.weight.data -= compute_gradient(layer.weight)
    term.after_update()
    assert_close(
        (before - layer.weight).flatten(1),
        3 * gradient @ damped.inverse(),
        atol=1e-3 * float(gradient.abs().max()),
        rtol=1e-2,
    )


def test_frozen_old_outputs_keep_rows_and_statistics():
    model = start_method(freeze=dict(type='FreezeOldOutputsTerm'))
    before = {key: x.clone() for key, x in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    labels = build_samples([[(8, 8, 40, 48, 3)]])
    losses = model.loss(torch.randn(1, 3, SIDE, SIDE), labels)
    model.parse_losses(losses)[0].backward()
    optimizer.step()
    model.terms['freeze'].after_update()
    after, key = model.state_dict(), 'bbox_head.heatmap_head.2.weight'
    is_changed = (after[key] != before[key]).flatten(1).any(dim=1)
    assert is_changed.tolist() == [False, False, False, True]
    statistics = [key for key in before if 'running' in key]
    assert statistics and all(after[x].equal(before[x]) for x in statistics)
