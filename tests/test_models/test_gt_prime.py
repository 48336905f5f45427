import pytest
import torch
from helpers import (
    SIDE,
    build_box_batch,
    build_model,
    build_model_config,
    build_random_outputs,
    build_samples,
    build_teacher_outputs,
    compute_reference_loss,
    get_maps,
)
from mmdet.registry import MODELS
from term_helpers import start_step
from torch.testing import assert_close

from mmdet_cl.config import resolve_method
from mmdet_cl.models import GTPrimeAssigner, TermInputs, build_adapter
from mmdet_cl.models.terms.gt_prime_assigner import PseudoLabelStatus

# Classes 0 and 1 are old, and 2 is new.
TRUTH = [[(0, 0, 40, 40, 2)], [(20, 20, 44, 44, 2)], []]
TEACHER = [
    [
        (2, 0, 40, 38, 0, 0.9),  # IoU 0.9025 with the ground-truth box
        (8, 0, 40, 38, 1, 0.8),  # IoU 0.76
        (50, 50, 70, 60, 0, 0.21),  # crosses the image border
        (44, 4, 60, 20, 0, 0.19),
    ],
    [
        (28, 28, 38, 38, 0, 0.7),  # the ground-truth box's cell
        (10, 50, 4, 60, 1, 0.6),  # negative width
        (0, 0, 40, 40, 1, 0.5),
    ],  # matches a ground-truth box of another image
    [],
]
GT_PRIME = [
    [*TRUTH[0], (8, 0, 40, 38, 1), (50, 50, 64, 60, 0)],
    [*TRUTH[1], (0, 0, 40, 40, 1)],
    [],
]


@pytest.fixture(scope='module')
def adapter():
    return build_adapter(build_model(build_model_config(), 3))


def build_method_terms(method):
    return {
        name: MODELS.build(cfg)
        for name, cfg in resolve_method(method).terms.items()
    }


def test_assigner_filters_pseudo_labels_as_in_the_paper(adapter):
    result = GTPrimeAssigner(max_per_img=4).assign(
        adapter, build_teacher_outputs(TEACHER, 2), build_box_batch(TRUTH)
    )
    assert [
        PseudoLabelStatus(v).name for v in result.statuses[:8].tolist()
    ] == [
        'OVERLAP',
        'KEPT',
        'KEPT',
        'LOW_SCORE',
        'CONFLICT',
        'EMPTY',
        'KEPT',
        'LOW_SCORE',
    ]
    for instances, rows in zip(
        result.boxes.to_instances(3), GT_PRIME, strict=True
    ):
        assert_close(
            torch.cat([instances.bboxes, instances.labels[:, None]], 1),
            torch.tensor(rows).float().reshape(-1, 5),
        )


def test_the_ablation_keeps_every_overlapping_box(adapter):
    assigner = build_method_terms('gt-prime-no-iou')['gt_prime'].assigner
    result = assigner.assign(
        adapter, build_teacher_outputs(TEACHER, 2), build_box_batch(TRUTH)
    )
    assert result.candidates.valid.sum() == 5


def compute_total_loss(method, inputs):
    return sum(
        value
        for term in build_method_terms(method).values()
        for key, value in term(inputs).items()
        if 'loss' in key
    ).item()


@pytest.mark.parametrize(
    'overrides, weights',
    [
        ({}, (1, 1, 0.1, 1, 0.3, 0.3, 0.3)),
        (
            dict(
                det=dict(weight=2),
                gt_prime=dict(weight=3, part_weights=dict(wh=5, offset=0)),
                distill=dict(part_weights=dict(logits=2, offset=10)),
            ),
            (2, 3, 0.5, 0, 0.6, 0.3, 3),
        ),
    ],
)
def test_total_loss_matches_equation_7(adapter, overrides, weights):
    student, teacher = (
        build_random_outputs(3, 3),
        build_teacher_outputs(TEACHER, 2),
    )
    inputs = TermInputs(
        adapter,
        student,
        teacher,
        build_box_batch(TRUTH),
        build_box_batch([[]] * 3),
        ('a', 'b'),
        ('c',),
    )
    det_weight, gt_prime_weight, size_weight, offset_weight, *kd_weights = (
        weights
    )
    focal, size, offset = compute_reference_loss(student, TRUTH, first_class=2)
    expected = det_weight * (focal + 0.1 * size + offset)
    focal, size, offset = compute_reference_loss(student, GT_PRIME)
    expected += gt_prime_weight * (
        focal + size_weight * size + offset_weight * offset
    )
    for weight, student_map, teacher_map in zip(
        kd_weights, get_maps(student), get_maps(teacher)
    ):
        differences = student_map.detach().numpy()[:, :2] - teacher_map.numpy()
        expected += weight * abs(differences).sum() / differences.size

    assert compute_total_loss(
        dict(name='gt-prime', terms=overrides), inputs
    ) == pytest.approx(expected, rel=1e-4)
    logged = build_method_terms('gt-prime')['gt_prime'](inputs)
    assert (logged['kept'], logged['rejected']) == (3, 3)


def start_gt_prime(family='centernet'):
    old_model = build_model(build_model_config(family), 2)
    if 'centernet' in family:  # random box sizes may all be negative
        old_model.bbox_head.wh_head[-1].bias.data.fill_(4)
    model = start_step(family, 'gt-prime', old_model, 'abc')
    return model.eval()  # with the same batch norm statistics as the teacher


@pytest.mark.parametrize(
    'family', ['centernet', 'stock-centernet', 'retinanet']
)
@pytest.mark.parametrize('truth', [TRUTH, [[], []]], ids=['objects', 'empty'])
def test_every_parameter_gets_a_finite_gradient(family, truth):
    model = start_gt_prime(family)
    losses = model.loss(
        torch.randn(len(truth), 3, SIDE, SIDE), build_samples(truth)
    )
    assert losses['gt_prime.kept'] > 0
    assert losses['distill.loss_logits'] < 1e-4  # initialized from the teacher
    model.parse_losses(losses)[0].backward()
    assert all(
        p.grad.isfinite().all() for p in model.parameters() if p.requires_grad
    )


def test_retinanets_old_channels_get_no_gradient_from_equation_5():
    model = start_gt_prime('retinanet')
    inputs = model.pair.build_term_inputs(
        torch.randn(3, 3, SIDE, SIDE), build_samples(TRUTH)
    )
    model.terms['det'](inputs)['loss_cls'].backward()
    grad = model.pair.adapter.head.retina_cls.bias.grad.view(9, 3)
    assert not grad[:, :2].any() and grad[:, 2].all()


def test_bfloat16_gives_float32_losses_of_nearly_the_same_value():
    model, images = start_gt_prime(), torch.randn(3, 3, SIDE, SIDE)
    values = []
    for model.pair.precision in ('float32', 'bfloat16'):
        losses = model.loss(images, build_samples(TRUTH))
        assert {x.dtype for x in losses.values()} == {torch.float32}
        values.append(losses['det.loss_wh'].item())
    assert values[0] != values[1] == pytest.approx(values[0], rel=0.02)


def test_teacher_runs_once_per_batch():
    model, calls = start_gt_prime(), []
    model.pair.teacher.model.neck.register_forward_hook(
        lambda *_: calls.append(1)
    )
    model.loss(torch.randn(3, 3, SIDE, SIDE), build_samples(TRUTH))
    assert len(calls) == 1


def test_no_value_is_read_back_to_the_host():
    # Meta tensors have shapes but no values, so any such read would raise.
    model = start_gt_prime()
    for network in (model.student, model.pair.teacher.model):
        network.to('meta')
    losses = model.loss(
        torch.empty(3, 3, SIDE, SIDE, device='meta'),
        [sample.to('meta') for sample in build_samples(TRUTH)],
    )
    assert {x.device.type for x in losses.values()} == {'meta'}
