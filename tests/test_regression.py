"""Losses, gradients and predictions of every method and detector family.

Each case trains one step for two iterations in float32, and is compared with
`fixtures/regression.npz`. After an intended change of results, record it again
with `MMDET_CL_RECORD=1 pytest tests/test_regression.py`.
"""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import STEPS, build_model, build_model_config, build_tiny_config
from mmengine.hooks import Hook

from mmdet_cl.engine import ContinualRunner

FIXTURE = Path(__file__).parent / 'fixtures/regression.npz'
CASES = [
    *(
        ('centernet', method)
        for method in (
            'auto', 'branch', 'finetune', 'finetune-fresh', 'gt-prime',
            'joint', 'lwf', 'sdr-kd2', 'sid-k2',
        )
    ),
    ('atss', 'lwf'),
    ('cascade-rcnn', 'mma'),
    ('dino', 'gt-prime'),
    ('faster-rcnn', 'auto'),
    ('faster-rcnn', 'branch'),
    ('faster-rcnn', 'rnol'),
    ('fcos', 'auto-no-replay'),
    ('gfl', 'erd'),
    ('retinanet', 'gt-prime'),
    ('rtmdet', 'auto-no-replay'),
    ('stock-centernet', 'gt-prime'),
    ('yolov2', 'auto'),
    ('yolox', 'gt-prime'),
]  # fmt: skip
DETECTION_COUNT = 5


class RecordingHook(Hook):
    def __init__(self):
        self.losses, self.gradients, self.detections = {}, [], []

    def before_train(self, runner):
        optimizer = runner.optim_wrapper.optimizer
        optimizer.register_step_pre_hook(self.record_gradients)
        # If student and teacher were equal, rounding errors would decide the
        # sign of an L1 distillation's gradient.
        generator = torch.Generator().manual_seed(0)
        for parameter in runner.model.parameters():
            if parameter.requires_grad:
                noise = torch.rand(parameter.shape, generator=generator)
                parameter.data *= 0.95 + 0.1 * noise

    def record_gradients(self, optimizer, args, kwargs):
        """Record the norm and a signed projection of each eighth of them."""
        gradient = torch.cat(
            [
                parameter.grad.flatten()
                for group in optimizer.param_groups
                for parameter in group['params']
                if parameter.grad is not None
            ]
        ).double()
        for part in gradient.chunk(8):
            direction = torch.arange(len(part)).double().square().sin()
            self.gradients.append([part.norm(), part @ direction])

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        for name, value in outputs.items():
            self.losses.setdefault(name, []).append(value.item())

    def after_test_iter(self, runner, batch_idx, data_batch, outputs):
        instances = outputs[0].pred_instances
        columns = instances.bboxes, instances.labels, instances.scores
        self.detections = torch.column_stack(columns).numpy()


def write_previous_model(model_cfg, kind, path):
    model = build_model(model_cfg, len(STEPS[0]))
    if 'centernet' in kind:  # or every box would be empty
        model.bbox_head.wh_head[-1].bias.data.fill_(4)
    for module in model.modules() if kind == 'yolox' else ():
        if isinstance(module, torch.nn.BatchNorm2d):  # inputs reach 255
            module.running_var *= 4
    meta = dict(dataset_meta=dict(classes=STEPS[0]))
    torch.save(dict(state_dict=model.state_dict(), meta=meta), path)
    return str(path)


def run_case(kind, method, boards, dinov2, directory):
    cfg = build_tiny_config(boards, directory / 'run')
    cfg.model = build_model_config(kind)
    cfg.model.data_preprocessor.pop('batch_augments', None)
    cfg.continual.update(step=1, method=dict(name=method), precision='float32')
    if method.startswith('auto'):  # it would damp these four images' updates
        cfg.continual.method.terms = dict(small_step=None)
    if method == 'branch':
        verifier = dict(checkpoint=str(dinov2))
        cfg.continual.method.branch = dict(
            shared='backbone', verifier=verifier
        )
    if method != 'joint':
        cfg.continual.previous = write_previous_model(
            cfg.model, kind, directory / 'previous.pth'
        )
    cfg.train_dataloader.batch_size = 2
    cfg.train_dataloader.dataset.indices = 4
    cfg.test_dataloader.dataset.indices = 1
    cfg.optim_wrapper = dict(
        optimizer=dict(type='SGD', lr=1e-2), clip_grad=dict(max_norm=1.0)
    )
    cfg.param_scheduler = None
    cfg.default_hooks.update(checkpoint=None, logger=None)
    if method == 'sdr-kd2':  # it needs the prototypes of step 0
        base_cfg = copy.deepcopy(cfg)
        base_cfg.load_from = base_cfg.continual.pop('previous')
        base_cfg.continual.step = 0
        runner = ContinualRunner.from_cfg(base_cfg)
        runner.train()
        runner.save_checkpoint(str(directory), 'previous.pth')
    runner, hook = ContinualRunner.from_cfg(cfg), RecordingHook()
    runner.register_hook(hook)
    runner.train()
    runner.test()
    return hook


@pytest.mark.parametrize('kind, method', CASES)
def test_results_match_the_fixture(kind, method, boards, dinov2, tmp_path):
    hook = run_case(kind, method, boards, dinov2, tmp_path)
    names = sorted(hook.losses)
    order = np.argsort(-hook.detections[:, 5])
    actual = dict(
        loss_names=np.array(names),
        losses=np.array([hook.losses[name] for name in names]),
        gradients=np.array(hook.gradients),
        detections=hook.detections[order[:DETECTION_COUNT]],
    )
    prefix = f'{kind}/{method}/'
    if os.getenv('MMDET_CL_RECORD'):
        stored = dict(np.load(FIXTURE)) if FIXTURE.exists() else {}
        stored.update({prefix + key: x for key, x in actual.items()})
        np.savez_compressed(FIXTURE, **stored)
    expected = {key: np.load(FIXTURE)[prefix + key] for key in actual}

    # Synthesis takes ten steps of Adam, which amplify rounding errors.
    tolerance = 0.05 if method == 'auto' else 0.005
    assert names == expected['loss_names'].tolist()
    np.testing.assert_allclose(
        actual['losses'], expected['losses'], rtol=tolerance, atol=1e-5
    )
    errors = abs(actual['gradients'] - expected['gradients'])
    # The whole gradient is clipped to a norm of 1.
    bounds = 4 * tolerance * expected['gradients'][:, :1] + 1e-3
    assert (errors <= bounds).all()
    assert len(expected['detections']) == DETECTION_COUNT
    # Rounding may reorder detections, so each is looked for among all.
    for row in expected['detections']:
        errors = abs(hook.detections - row)
        assert (errors <= [0.1] * 4 + [0, tolerance * row[5]]).all(1).any()
