"""Training and prediction in each precision, on a CPU and on a GPU."""

import pytest
import torch
from helpers import (
    SIDE,
    assert_detections_match,
    build_detector,
    build_tiny_config,
    predict_instances,
)
from mmengine.hooks import Hook

from mmdet_cl.engine import ContinualRunner
from mmdet_cl.models import speed_up
from mmdet_cl.utils.precision import has_bfloat16

AMP = {'optim_wrapper.type': 'AmpOptimWrapper'}


@pytest.fixture(params=['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr('mmengine.device.utils.DEVICE', request.param)
    return request.param


class RecordingHook(Hook):
    """Records the losses, and the device and dtype of each neck's output."""

    def before_train(self, runner):
        self.losses, self.output_types = [], {}
        for model in (runner.model.student, runner.model.pair.teacher.model):
            model.neck.register_forward_hook(self.record_output)

    def record_output(self, module, args, outputs):
        types = self.output_types.setdefault(module, set())
        types.add((outputs[0].device.type, outputs[0].dtype))

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.losses.append(float(outputs['loss'].detach()))


def train_step(boards, base, work_dir, precision, options=()):
    """Return the losses, and the output types common to both networks."""
    step = dict(step=1, method='auto', previous=str(base), precision=precision)
    cfg = build_tiny_config(boards, work_dir, dict(options, continual=step))
    runner, hook = ContinualRunner.from_cfg(cfg), RecordingHook()
    runner.register_hook(hook)
    runner.train()
    assert all(x.isfinite().all() for x in runner.model.parameters())
    teacher_types, student_types = hook.output_types.values()
    assert teacher_types == student_types
    return hook.losses, student_types


def test_teacher_uses_student_device_and_precision(
    boards, base, tmp_path, device
):
    losses, types = {}, {}
    for precision in ('float32', 'bfloat16', 'auto'):
        losses[precision], types[precision] = train_step(
            boards, base, tmp_path / precision, precision
        )
    assert types['float32'] == {(device, torch.float32)}
    assert types['bfloat16'] == {(device, torch.bfloat16)}
    is_native = has_bfloat16(torch.device(device))
    assert types['auto'] == types['bfloat16' if is_native else 'float32']
    assert losses['bfloat16'] == pytest.approx(losses['float32'], rel=0.1)


@pytest.mark.gpu
def test_training_with_amp(boards, base, tmp_path):
    expected, _ = train_step(boards, base, tmp_path / 'float32', 'float32')
    losses, types = train_step(boards, base, tmp_path / 'amp', 'auto', AMP)
    assert types in ({('cuda', torch.float16)}, {('cuda', torch.bfloat16)})
    assert losses[0] == pytest.approx(expected[0], rel=0.1)


@pytest.mark.parametrize('model_name', ['centernet', 'gfl', 'faster-rcnn'])
def test_default_precision_matches_cpu_float32(model_name, device):
    model, images = build_detector(model_name), torch.randn(1, 3, SIDE, SIDE)
    expected = predict_instances(model, images)
    speed_up(model.to(device))
    actual = predict_instances(model, images.to(device))
    # Rounding to bfloat16 can flip a near tie in NMS.
    max_unmatched = int(has_bfloat16(torch.device(device)))
    assert_detections_match(
        actual, expected, 0.05, bbox_atol=1, max_unmatched=max_unmatched
    )
