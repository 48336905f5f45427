"""LwF, SID and SDR, each against its formula."""

from itertools import combinations, permutations

import numpy as np
import pytest
import torch
from helpers import (
    build_box_batch,
    build_model,
    build_model_config,
    build_random_outputs,
    build_teacher_outputs,
    get_maps,
)
from mmdet.registry import MODELS

from mmdet_cl import InputError
from mmdet_cl.config import resolve_method
from mmdet_cl.models import (
    InterRelationTerm,
    PrototypeTerm,
    RestoreOldRowsTerm,
    TermInputs,
    build_adapter,
)


def compute_mse(a, b):
    return float(((a - b) ** 2).mean())


@pytest.fixture
def inputs():
    # Boxes so small that each labels a single cell.
    truth = [[(8, 8, 12, 12, 2), (40, 8, 44, 12, 2)], [], []]
    teacher = [
        [(8, 8, 12, 12, 0, 0.9)],
        [(20, 20, 24, 24, 1, 0.4), (40, 40, 44, 44, 0, 0.2)],
        [],
    ]
    student = build_random_outputs(3, 3)
    student.features['neck'][0].requires_grad_()
    return TermInputs(
        build_adapter(build_model(build_model_config(), 3)),
        student,
        build_teacher_outputs(teacher, 2),
        build_box_batch(truth),
        build_box_batch([[]] * 3),
        ('a', 'b'),
        ('c',),
    )


def compute_losses(method, term, inputs):
    values = MODELS.build(resolve_method(method).terms[term])(inputs)
    return {key: value.item() for key, value in values.items()}


@pytest.mark.parametrize(
    'method, count, weight',
    [('lwf', 3, 1), ('sid', 1, 1), ('sdr-kd1', 1, 1), ('sdr-kd2@2.5', 2, 2.5)],
)
def test_each_method_distils_its_configured_outputs(
    inputs, method, count, weight
):
    pairs = zip(get_maps(inputs.student), get_maps(inputs.teacher))
    expected = [
        weight * compute_mse(student.detach()[:, :2], t)
        for student, t in pairs
    ]
    assert list(
        compute_losses(method, 'distill', inputs).values()
    ) == pytest.approx(expected[:count])


def test_sid_distils_the_hidden_layers(inputs):
    expected = np.mean(
        [
            compute_mse(
                inputs.student.features[n][0], inputs.teacher.features[n][0]
            )
            for n in ('heatmap', 'wh', 'offset')
        ]
    )
    assert compute_losses('sid', 'hidden', inputs) == pytest.approx(
        dict(loss_features=expected)
    )


def test_sid_relation_loss_matches_its_formula(inputs):
    student, teacher = (
        x.features['neck'][0].detach()
        for x in (inputs.student, inputs.teacher)
    )
    errors = [
        (
            compute_mse(student[i], student[j])
            - compute_mse(teacher[i], teacher[j])
        )
        ** 2
        for i, j in combinations(range(3), 2)
    ]
    for method in ('sid-k3', 'sid-k4'):  # the batch has only three
        assert compute_losses(method, 'relation', inputs)['loss_relation'] == (
            pytest.approx(sum(errors), rel=1e-3)
        )
    assert compute_losses('sid-k2', 'relation', inputs)['loss_relation'] in [
        pytest.approx(error, rel=1e-3) for error in errors
    ]
    single_image = inputs._replace(
        student=build_random_outputs(1, 3), teacher=build_random_outputs(1, 2)
    )
    assert InterRelationTerm()(single_image)['loss_relation'] == 0


@pytest.mark.parametrize(
    'family, num_anchors', [('centernet', 1), ('retinanet', 9)]
)
def test_sid_restores_only_the_old_rows(family, num_anchors):
    adapter = build_adapter(build_model(build_model_config(family), 3))
    term = RestoreOldRowsTerm()
    term.start(adapter, 'ab', 'c', None)
    weights = adapter.model.state_dict()
    before = {key: weights[key].clone() for key in adapter.class_rows()}
    for parameter in adapter.model.parameters():
        parameter.data += 1
    term.after_update()
    for key, old in before.items():
        changed = (weights[key] != old).reshape(3 * num_anchors, -1).any(dim=1)
        assert changed.tolist() == [False, False, True] * num_anchors


def test_sdr_losses_match_their_formulas(inputs):
    stored = torch.rand(3, 3).double()  # background, 'b', 'a'
    term = PrototypeTerm()
    term.start(
        inputs.adapter,
        'ab',
        'c',
        dict(
            classes=['b', 'a'],
            sums=10 * stored,
            counts=torch.full((3,), 10.0).double(),
        ),
    )
    values = term(inputs)

    features = (
        inputs.student.features['neck'][0].detach().permute(0, 2, 3, 1).numpy()
    )
    is_new = np.zeros((3, 16, 16), bool)
    is_new[0, 2, [2, 10]] = True
    new, background = features[is_new], features[~is_new]
    means = [new.mean(axis=0), background.mean(axis=0)]
    scaled = np.concatenate([new / new.max(), background / background.max()])
    assert {k: v.item() for k, v in values.items()} == pytest.approx(
        dict(
            # The teacher's 'a' detections are on a labelled cell or below 0.3.
            loss_matching=compute_mse(features[1, 5, 5], stored[1].numpy()),
            loss_attraction=(
                compute_mse(new, means[0])
                + compute_mse(background, stored[0].numpy())
            )
            / 2,
            loss_repulsion=np.mean(
                [1 / np.linalg.norm(a - b) for a, b in permutations(means)]
            ),
            loss_sparsity=np.mean(np.exp(scaled).sum(1) / scaled.sum(1)),
        ),
        rel=1e-4,
    )
    assert term.state_dict()['counts'].tolist() == [10, 10, 10, 2]
    sum(values.values()).backward()
    assert inputs.student.features['neck'][0].grad.isfinite().all()


def test_sdr_gathers_running_means_in_step_0(inputs):
    term = PrototypeTerm(gather_only=True)
    term.start(inputs.adapter, '', 'abc', None)
    cells = []
    for _ in range(2):
        student = build_random_outputs(3, 3)
        assert term(inputs._replace(student=student, old_classes=())) == {}
        cells.append(student.features['neck'][0][0, :, 2, [2, 10]])
    state = term.state_dict()
    assert state['counts'].tolist() == [2 * (3 * 256 - 2), 0, 0, 4]
    assert state['sums'][3].tolist() == pytest.approx(
        torch.cat(cells, 1).sum(1).tolist()
    )


def test_sdr_needs_the_previous_prototypes(inputs):
    with pytest.raises(InputError, match='no prototypes'):
        PrototypeTerm().start(inputs.adapter, 'ab', 'c', None)
