"""The wrapper detector is interchangeable with its student."""

import pytest
import torch
from helpers import (
    SIDE,
    build_detector,
    build_model,
    build_model_config,
    build_samples,
)
from term_helpers import build_wrapper, start_step
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.config import resolve_method

LABELS = [[(8, 8, 40, 48, 3)], [(4, 4, 30, 30, 3)]]
for_each_family = pytest.mark.parametrize(
    'family', ['stock-centernet', 'retinanet', 'faster-rcnn']
)


def get_module_types(model):
    return {name: type(module) for name, module in model.named_modules()}


def get_parameter_names(model):
    return [name for name, _ in model.named_parameters()]


@for_each_family
def test_state_dict_loads_from_and_into_a_plain_model(family):
    source, target = (
        build_model(build_model_config(family), 4) for _ in range(2)
    )
    model = start_step(family, 'gt-prime', build_detector(family))
    assert list(model.state_dict()) == list(source.state_dict())
    assert get_parameter_names(model) == get_parameter_names(source)
    model.load_state_dict(source.state_dict())
    target.load_state_dict(model.state_dict())
    assert_close(target.state_dict(), source.state_dict(), atol=0, rtol=0)


def test_teacher_is_excluded_from_state_dict_parameters_and_modules():
    model = start_step('centernet', 'gt-prime', build_detector('centernet'))
    teacher = model.pair.teacher.model
    addresses = {x.data_ptr() for x in teacher.state_dict().values()}
    tensors = [*model.state_dict().values(), *model.parameters()]
    assert addresses and addresses.isdisjoint(x.data_ptr() for x in tensors)
    assert set(teacher.modules()).isdisjoint(model.modules())
    assert model.student.training and not teacher.training


@for_each_family
def test_disabled_fast_path_keeps_stock_modules_and_equal_losses(family):
    old_model, images = build_detector(family), torch.randn(2, 3, SIDE, SIDE)
    stock, fast = (
        start_step(family, 'auto-no-replay', old_model, fast_path=fast_path)
        for fast_path in (False, True)
    )
    stock_types = get_module_types(old_model)
    for network in (stock.student, stock.pair.teacher.model):
        assert get_module_types(network) == stock_types
        assert all(x.is_contiguous() for x in network.parameters())
        for module in network.modules():
            assert not module._forward_hooks | module._forward_pre_hooks
    for network in (fast.student, fast.pair.teacher.model):
        assert get_module_types(network) != stock_types
    assert stock.pair.trunk is None
    losses = []
    for model in (stock, fast):
        for parameter in model.parameters():
            if parameter.requires_grad:  # or distillation losses would be 0
                parameter.data *= 0.8
        torch.manual_seed(1)  # R-CNN samples RoIs
        losses.append(model.loss(images, build_samples(LABELS)))
    assert losses[0]['distill.loss_scores'] > 0.01
    assert_close(*losses, atol=1e-4, rtol=1e-3)


@for_each_family
def test_no_module_has_instance_level_forward_or_loss(family):
    model = start_step(family, 'gt-prime', build_detector(family))
    model.loss(torch.randn(2, 3, SIDE, SIDE), build_samples(LABELS))
    for module in (*model.modules(), *model.pair.teacher.model.modules()):
        assert vars(module).keys().isdisjoint({'forward', 'loss'}), module


def test_loss_raises_outside_training():
    model = start_step('centernet', 'gt-prime', build_detector('centernet'))
    model.finish_training()
    with pytest.raises(RuntimeError, match='start_training'):
        model.loss(torch.randn(2, 3, SIDE, SIDE), build_samples(LABELS))


def test_distillation_requires_a_previous_checkpoint():
    model = build_wrapper('centernet', 4, resolve_method('lwf').terms)
    with pytest.raises(InputError, match="'distill' needs a teacher"):
        model.start_training('abc', 'd')
