"""Equivalence of the fast path and stock modules."""

import copy
import ctypes
import pickle
import platform

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SIDE,
    STOCK,
    assert_detections_match,
    build_detector,
    build_model,
    build_model_config,
    build_samples,
    predict_instances,
)
from hypothesis import given
from hypothesis import strategies as st
from mmcv.cnn import ConvModule, ConvWS2d
from mmcv.ops import ModulatedDeformConv2dPack, modulated_deform_conv
from mmdet.registry import MODELS
from torch import nn
from torch.testing import assert_close

from mmdet_cl.optimization import (
    FrozenStages,
    convert_modules,
    folding,
    prediction,
    speed_up,
    trunk,
    use_prepared_weights,
    winograd,
)


@given(
    st.integers(1, 4),
    st.integers(1, 13),
    st.integers(1, 13),
    st.sampled_from([200, 2**21]),
    st.booleans(),
)
def test_winograd_equals_direct_convolution(
    batch, height, width, chunk_values, channels_last
):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    conv = winograd.WinogradConv2d(5, 7, 3, padding=1)
    conv.to(memory_format=layout).weight.data.normal_()
    x = torch.randn(batch, 5, height, width).to(memory_format=layout)
    inputs = [x.requires_grad_(), conv.weight, conv.bias]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, 'is_winograd_faster', lambda *_: True)
        patch.setattr(winograd, '_CHUNK_VALUES', chunk_values)
        actual = conv(x)
        # Overwrites the reused buffers before the backward pass.
        conv._conv_forward(*map(torch.randn_like, inputs))
        expected = F.conv2d(*inputs, padding=1)
        grad = torch.randn_like(expected)
        assert_close(
            [actual, *torch.autograd.grad(actual, inputs, grad)],
            [expected, *torch.autograd.grad(expected, inputs, grad)],
            atol=1e-3,
            rtol=1e-4,
        )


def test_conversion_preserves_outputs_and_weights():
    stock = nn.Sequential(
        nn.Conv2d(96, 96, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(96, 96, 3, padding=2, dilation=2),
        nn.Conv2d(96, 96, 3, 2, 1),
    )
    fast = convert_modules(copy.deepcopy(stock))
    x = torch.randn(2, 96, 16, 16)
    assert not torch.equal(fast[0](x), stock[0](x))  # another algorithm ran
    assert_close(fast(x), stock(x), atol=1e-4, rtol=1e-4)
    assert_close(fast.state_dict(), stock.state_dict(), atol=0, rtol=0)


NARROW_CONVS = {
    'shortcut': lambda: nn.Conv2d(4, 16, 1, 2),
    'widest': lambda: nn.Conv2d(15, 16, 1, 2),
    'one-axis': lambda: nn.Conv2d(4, 16, 1, (1, 2)),
    'subclass': lambda: ConvWS2d(4, 16, 1, 2),
    'transposed': lambda: nn.ConvTranspose2d(16, 4, 1, 2, output_padding=1),
}


@pytest.mark.parametrize('name', NARROW_CONVS)
def test_narrow_strided_convolution_gradients(name):
    fast = NARROW_CONVS[name]()
    reference = copy.deepcopy(fast).double()
    fast = convert_modules(fast)
    x = torch.randn(8, fast.in_channels, 32, 32)
    y = fast(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous()  # or the backward pass may crash the test run
    grad = torch.randn(y.shape)
    y.backward(grad)
    reference(x.double()).backward(grad.double())
    assert_close(
        fast.weight.grad, reference.weight.grad.float(), atol=0.01, rtol=1e-3
    )


@pytest.fixture
def nan_filled_allocations():
    if platform.libc_ver()[0] != 'glibc':
        pytest.skip('needs glibc')
    mallopt, perturb = ctypes.CDLL(None).mallopt, -6
    mallopt(perturb, 256)  # new blocks get the complement of its low byte
    assert torch.empty(4096).isnan().all()
    yield
    mallopt(perturb, 0)


@pytest.mark.parametrize('conv_type', ['Conv2d', 'ConvWS'])
@pytest.mark.parametrize('height', [1, 5])
def test_bfloat16_gradients_of_one_pixel_wide_input(
    conv_type, height, nan_filled_allocations
):
    fast = ConvModule(
        32, 32, 3, 2, 1, conv_cfg=dict(type=conv_type), act_cfg=None
    )
    reference = copy.deepcopy(fast).double()
    fast = convert_modules(fast)
    x = torch.randn(3, 32, height, 1).bfloat16()
    with torch.autocast('cpu'):
        y = fast(x)
    assert y.dtype == torch.bfloat16
    grad = torch.randn_like(y)
    y.backward(grad)
    reference(x.double()).backward(grad.double())
    expected = reference.conv.weight.grad.float()
    error = (fast.conv.weight.grad - expected).abs().max()
    assert error < 0.02 * expected.abs().max()


def randomize_batch_norms(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (*norm.parameters(), norm.running_var):
                tensor.data.uniform_(0.5, 1.5)
            norm.running_mean.normal_(std=0.3)
    return model


def build_conv_modules():
    def build_block(norm='BN', **kwargs):
        norm_cfg = dict(type=norm, **kwargs.pop('norm_args', {}))
        return ConvModule(3, 3, 3, padding=1, norm_cfg=norm_cfg, **kwargs)

    model = nn.Sequential(
        build_block(bias=True),
        build_block(order=('norm', 'conv', 'act')),
        build_block(conv_cfg=dict(type='ConvWS')),
        build_block('GN', norm_args=dict(num_groups=1)),
        build_block(norm_args=dict(affine=False), act_cfg=dict(type='SiLU')),
        build_block(padding_mode='reflect'),
        build_block(with_spectral_norm=True),
        build_block(groups=3, act_cfg=None),
        build_block(),
        build_block(),
    )
    model[-1].conv = model[-2].conv  # as in RTMDet's head
    return model


def build_resnet(backbone_type='ResNet', **kwargs):
    cfg = dict(
        base_channels=8, stem_channels=8, out_indices=(2,), num_stages=3
    )
    cfg.update(strides=(1, 2, 2), dilations=(1, 1, 1), norm_eval=False)
    return MODELS.build(dict(cfg, type=backbone_type, **kwargs))


BLOCKS = {
    'conv-modules': build_conv_modules,
    'basic': lambda: build_resnet(depth=18),
    'bottleneck': lambda: build_resnet(depth=50, style='caffe'),
    'v1d': lambda: build_resnet('ResNetV1d', depth=50),
    'resnext': lambda: build_resnet(
        'ResNeXt', depth=50, groups=2, base_width=32
    ),
    'recomputed': lambda: build_resnet(depth=18, with_cp=True),
}


@pytest.mark.parametrize('training', [False, True])
@pytest.mark.parametrize('name', BLOCKS)
def test_fused_blocks_match_outputs_and_gradients(name, training):
    stock = randomize_batch_norms(BLOCKS[name]()).double()
    stock.train(training)
    fast = convert_modules(copy.deepcopy(stock))
    assert any('Fused' in type(x).__name__ for x in fast.modules())
    x = torch.randn(2, 3, 32, 32).double()

    def run_step(model):
        y = model(x)[0]
        y.square().mean().backward()
        return y, [p.grad for p in model.parameters()], model.state_dict()

    assert_close(run_step(fast), run_step(stock))


@pytest.mark.parametrize('name', BLOCKS)
def test_prepared_weights_support_any_input_size(name):
    stock = randomize_batch_norms(BLOCKS[name]())
    stock.eval()
    fast, prepared = convert_modules(copy.deepcopy(stock)), {}
    for shape in [(2, 3, 32, 32), (1, 3, 17, 40), (2, 3, 32, 32)]:
        x = torch.randn(shape)
        with use_prepared_weights(prepared):
            assert_close(fast(x), stock(x), atol=1e-4, rtol=1e-3)
    assert prepared


def test_frozen_batch_norm_input_is_not_saved_for_backward():
    def count_saved_values(model):
        sizes = {}

        def pack(x):
            sizes[x.data_ptr()] = x.numel()
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            model(torch.randn(4, 3, 128, 128))
        return sum(sizes.values())

    stock = build_resnet(depth=50)
    stock.eval()
    fast = convert_modules(copy.deepcopy(stock))
    assert count_saved_values(fast) < 0.6 * count_saved_values(stock)


def test_hooked_layers_are_not_fused():
    stock = randomize_batch_norms(build_resnet(depth=18))
    stock.eval()
    fast, recorded = convert_modules(copy.deepcopy(stock)), []
    x = torch.randn(1, 3, 32, 32)
    for model in (stock, fast):
        for layer in (model.layer1[0].conv2, model.layer2[0].bn1):
            layer.register_forward_hook(
                lambda m, x, y: recorded.append(y.clone())
            )
        with use_prepared_weights({}):
            model(x)
    assert_close(recorded[2:], recorded[:2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('model_name', [*STOCK, 'stock-centernet'])
def test_speed_up_preserves_detections(model_name):
    model, images = build_detector(model_name), torch.randn(1, 3, SIDE, SIDE)
    expected, keys = predict_instances(model, images), list(model.state_dict())
    speed_up(model, 'float32')
    float32_result = predict_instances(model, images)
    assert_detections_match(float32_result, expected)
    assert list(model.state_dict()) == keys
    speed_up(model, 'bfloat16')
    bfloat16_result = predict_instances(model, images)
    assert not torch.equal(bfloat16_result.scores, float32_result.scores)
    # Rounding can flip a near tie in NMS or in DINO's query selection.
    assert_detections_match(
        bfloat16_result, expected, 0.05, bbox_atol=1, max_unmatched=1
    )


def test_conversion_preserves_shared_modules_and_parameters():
    model = build_detector('rtmdet')
    parameter_ids = list(map(id, model.parameters()))
    speed_up(model)
    for clone in (model, copy.deepcopy(model)):
        first, second, _ = (x[0].conv for x in clone.bbox_head.cls_convs)
        assert first is second and type(first) is winograd.WinogradConv2d
    assert list(map(id, model.parameters())) == parameter_ids


def test_repeated_speed_up_adds_no_hooks():
    def count_hooks(model):
        return [
            len(x._forward_pre_hooks) + len(x._forward_hooks)
            for x in model.modules()
        ]

    model = build_detector('stock-centernet')
    speed_up(model)
    expected = count_hooks(model)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        speed_up(clone, 'bfloat16')
        assert count_hooks(clone) == expected


def raise_in_backbone(error, prepend):
    """Return a model whose prediction has just failed with ``error``."""

    def raise_error(module, args):
        raise error

    model = build_detector('retinanet')
    speed_up(model, 'bfloat16')
    hook = model.backbone.register_forward_pre_hook(
        raise_error, prepend=prepend
    )
    with hook, pytest.raises(error):
        predict_instances(model, torch.randn(1, 3, SIDE, SIDE))
    return model


def assert_no_context_is_open():
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled('cpu')
    assert folding.get_prepared_weights() is None


@pytest.mark.filterwarnings('error:module forward hook')
@pytest.mark.parametrize('prepend', [False, True])
def test_exception_closes_all_contexts(prepend):
    raise_in_backbone(ValueError, prepend)
    assert_no_context_is_open()


def test_next_call_closes_contexts_after_keyboard_interrupt():
    model = raise_in_backbone(KeyboardInterrupt, prepend=False)
    model.train()
    (scores, *_), _ = model(torch.randn(2, 3, SIDE, SIDE))
    assert scores.requires_grad and scores.dtype == torch.float32
    assert_no_context_is_open()


@pytest.mark.parametrize('model_name', ['centernet', 'retinanet'])
def test_training_frees_prepared_weights(model_name):
    model, images = build_detector(model_name), torch.randn(2, 3, SIDE, SIDE)
    if model_name != 'centernet':  # which is on the fast path by default
        speed_up(model, 'float32')
    predict_instances(model, images[:1])
    assert prediction._caches[model][2]
    model.train()
    model(images, build_samples([[(8, 8, 40, 40, 1)], []]), mode='loss')
    assert model not in prediction._caches


@pytest.mark.parametrize('model_name', ['centernet', 'retinanet'])
@pytest.mark.parametrize(
    'edit',
    [
        lambda net: net.conv1.weight.data.mul_(2),
        lambda net: net.conv1.weight.data[5].zero_(),
        lambda net: net.conv1.weight.data[:, 2].zero_(),
        lambda net: net.conv1.weight.detach()[1:, 1:].zero_(),
        lambda net: net.bn1.running_mean.data[3].add_(1),
        lambda net: net.load_state_dict(
            randomize_batch_norms(net).state_dict()
        ),
    ],
)
def test_weight_changes_invalidate_prepared_weights(model_name, edit):
    model = build_detector(model_name)
    speed_up(model, 'float32')
    images = torch.randn(1, 3, SIDE, SIDE)
    before = predict_instances(model, images)
    edit(model.backbone)
    after = predict_instances(model, images)
    assert not torch.equal(after.scores, before.scores)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        actual = predict_instances(clone, images)
        assert_close(actual.to_dict(), after.to_dict(), atol=0, rtol=0)


@pytest.mark.parametrize('frozen_stages', [0, 1, 2, 3])
@pytest.mark.parametrize('deep_stem', [False, True])
def test_frozen_trunk_matches_backbone(monkeypatch, frozen_stages, deep_stem):
    monkeypatch.setattr(trunk, '_CPU_CHUNK_PIXELS', 2 * SIDE * SIDE)
    cfg = build_model_config()
    cfg.backbone.update(frozen_stages=frozen_stages, deep_stem=deep_stem)
    model, images = build_model(cfg, 2), torch.randn(3, 3, SIDE, SIDE)
    frozen_trunk = FrozenStages.find_shared(model, copy.deepcopy(model))
    with use_prepared_weights({}):
        outputs = frozen_trunk(images)
    assert_close(
        frozen_trunk.forward_backbone(model, outputs),
        model.backbone(images),
        atol=1e-4,
        rtol=1e-4,
    )


def test_only_frozen_and_equal_stages_are_shared():
    cfg = build_model_config()
    assert FrozenStages.find_shared(build_model(cfg, 2)) is None
    cfg.backbone.frozen_stages = 1
    models = build_model(cfg, 2), build_model(cfg, 2)
    assert FrozenStages.find_shared(*models) is None


def test_mmcv_kernels_receive_contiguous_float32(monkeypatch):
    stock = nn.Sequential(
        nn.Conv2d(3, 4, 1), ModulatedDeformConv2dPack(4, 4, 3, padding=1)
    )
    stock[1].conv_offset.weight.data.normal_(std=0.1)
    fast = convert_modules(copy.deepcopy(stock))
    x = torch.randn(2, 3, 6, 6)
    assert_close(fast(x), stock(x))  # compiled mmcv would fail here

    recorded = []
    monkeypatch.setattr(
        modulated_deform_conv.ext_module,
        'modulated_deform_conv_forward',
        lambda *args, **kwargs: recorded.extend(args),
    )
    with torch.autocast('cpu', torch.bfloat16):
        fast(x)
    assert {(x.dtype, x.is_contiguous()) for x in recorded} == {
        (torch.float32, True)
    }
