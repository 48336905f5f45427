"""Operators are called through ``mmcv.ops``, so compiled mmcv passes too."""

import math

import mmcv._ext
import pytest
import torch
import torch.nn.functional as F
from mmcv import ops
from mmcv.ops import multi_scale_deform_attn as attention
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from mmdet.models.necks import DyHead
from torch.testing import assert_close

COMPILED = not mmcv._ext.__file__.endswith('.py')
lite_only = pytest.mark.skipif(COMPILED, reason='mmcv is compiled')
# The first two have an IoU of 1/3, or of 66/176 with offset=1.
BOXES = [[0.0, 0, 10, 10], [5, 0, 15, 10], [40, 40, 50, 50]]


@pytest.fixture(params=['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
def device(request):
    return request.param


def assert_same_function(function, reference, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    actual, expected = function(*inputs), reference(*inputs)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    grad = torch.randn_like(actual)
    assert_close(
        torch.autograd.grad(actual, inputs, grad),
        torch.autograd.grad(expected, inputs, grad),
        atol=1e-3,
        rtol=1e-4,
    )


@pytest.mark.parametrize('offset, kept', [(0, [1, 0, 2]), (1, [1, 2])])
def test_nms(device, offset, kept):
    scores = torch.tensor([0.8, 0.9, 0.1], device=device)
    _, inds = ops.nms(torch.tensor(BOXES, device=device), scores, 0.35, offset)
    assert inds.tolist() == kept


@pytest.mark.parametrize(
    'method, offset, kept, scores',
    [
        ('gaussian', 0, [1, 0, 2], [0.9, 0.8 * math.exp(-2 / 9), 0.6]),
        (
            'gaussian',
            1,
            [1, 0, 2],
            [0.9, 0.8 * math.exp(-2 * (3 / 8) ** 2), 0.6],
        ),
        ('linear', 0, [1, 2, 0], [0.9, 0.6, 0.8 * 2 / 3]),
        ('naive', 0, [1, 2], [0.9, 0.6]),
    ],
)
def test_soft_nms(device, method, offset, kept, scores):
    boxes = torch.tensor(BOXES, device=device)
    dets, inds = ops.soft_nms(
        boxes,
        boxes.new_tensor([0.8, 0.9, 0.6]),
        0.3,
        sigma=0.5,
        method=method,
        offset=offset,
    )
    assert inds.tolist() == kept
    assert dets[:, 4].tolist() == pytest.approx(scores)
    assert torch.equal(dets[:, :4], boxes[kept])


def test_nms_with_empty_input():
    for op in (ops.nms, ops.soft_nms):
        dets, inds = op(torch.zeros(0, 4), torch.zeros(0), 0.5)
        assert dets.shape == (0, 5) and inds.shape == (0,)


def test_roi_align_on_whole_cells_is_average_pooling(device):
    rois = torch.tensor([[1.0, 4, 0, 16, 8]], device=device)
    assert_same_function(
        lambda x: ops.roi_align(x, rois, (2, 3), 0.5, 2, 'avg', True),
        lambda x: F.avg_pool2d(x[1:, :, :4, 2:8], 2),
        [torch.randn(2, 3, 6, 9, device=device)],
    )


@lite_only
def test_roi_align_in_bfloat16():
    x = torch.ones(1, 1, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    ops.roi_align(x, torch.tensor([[0.0, 0, 0, 4, 4]]), 2).sum().backward()
    assert (x.grad == 0.25).all()


def test_sigmoid_focal_loss(device):
    if COMPILED and device == 'cpu':
        pytest.skip('compiled mmcv has it only for GPUs')
    labels = torch.tensor([0, 3, 2, 3], device=device)  # 3 is background
    assert_same_function(
        lambda x: ops.sigmoid_focal_loss(x, labels, 1.5, 0.3, None, 'none'),
        lambda x: py_sigmoid_focal_loss(
            x, F.one_hot(labels)[:, :3], None, 1.5, 0.3, 'none'
        ),
        [torch.randn(4, 3, device=device)],
    )


def reference_deform_conv(x, offset, weight, mask=None):
    """Convolve by sampling each tap, at stride (2, 1) and padding (1, 0)."""
    ys, xs = torch.meshgrid(
        *(torch.arange(n, device=x.device) for n in offset.shape[2:]),
        indexing='ij',
    )
    out = 0
    for tap in range(9):
        i, j = divmod(tap, 3)
        y, x_ = (
            2 * ys - 1 + i + offset[:, 2 * tap],
            xs + j + offset[:, 2 * tap + 1],
        )
        grid = torch.stack(
            [(2 * x_ + 1) / x.size(3), (2 * y + 1) / x.size(2)], -1
        )
        sampled = F.grid_sample(x, grid - 1, align_corners=False)
        if mask is not None:
            sampled = sampled * mask[:, tap, None]
        out = out + F.conv2d(
            sampled, weight[:, :, i : i + 1, j : j + 1], groups=2
        )
    return out


def test_deformable_convolutions(device):
    shapes = [(2, 4, 7, 6), (2, 18, 4, 4), (6, 2, 3, 3), (2, 9, 4, 4), (6,)]
    x, offset, weight, mask, bias = (
        torch.randn(shape, device=device) for shape in shapes
    )
    geometry = ((2, 1), (1, 0), 1, 2, 1)
    assert_same_function(
        lambda *args: ops.deform_conv2d(*args, *geometry),
        reference_deform_conv,
        [x, offset, weight],
    )
    assert_same_function(
        lambda *args: ops.modulated_deform_conv2d(*args, *geometry),
        lambda x, o, m, w, b: (
            reference_deform_conv(x, o, w, m) + b[:, None, None]
        ),
        [x, offset, mask, weight, bias],
    )


def test_dyhead_trains_on_levels_of_different_sizes(device):
    neck = DyHead(16, 16, num_blocks=1, zero_init_offset=False).to(device)
    levels = [
        torch.randn(2, 16, *size, device=device)
        for size in ((9, 12), (5, 6), (3, 3))
    ]
    outputs = neck(levels)
    assert [x.shape for x in outputs] == [x.shape for x in levels]
    sum(x.square().sum() for x in outputs).backward()
    gradient = neck.dyhead_blocks[0].spatial_conv_offset.weight.grad
    assert gradient.isfinite().all() and gradient.any()


@lite_only
def test_offsets_smaller_than_the_output_raise():
    x, offset, mask, weight = map(
        torch.ones, [(1, 1, 4, 4), (1, 18, 3, 3), (1, 9, 3, 3), (1, 1, 3, 3)]
    )
    with pytest.raises(ValueError, match=r'\(3, 3\) are smaller .* \(4, 4\)'):
        ops.modulated_deform_conv2d(x, offset, mask, weight, None, 1, 1)


def test_deformable_attention(device):
    if COMPILED and device == 'cpu':
        pytest.skip('compiled mmcv has it only for GPUs')
    shapes = torch.tensor([[3, 2], [2, 1]], device=device)
    starts = shapes.new_tensor([0, 6])
    inputs = [
        torch.rand(shape, device=device)
        for shape in ((2, 8, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3))
    ]
    assert_same_function(
        lambda value, locations, weights: (
            attention.MultiScaleDeformableAttnFunction.apply(
                value, shapes, starts, locations, weights, 2
            )
        ),
        lambda value, locations, weights: (
            attention.multi_scale_deformable_attn_pytorch(
                value, shapes, locations, weights
            )
        ),
        inputs,
    )


@lite_only
def test_unsupported_operator_error_names_it():
    x, rois = torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 4, 4]])
    with pytest.raises(NotImplementedError, match="'box_iou_rotated'"):
        ops.box_iou_rotated(rois, rois)
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        ops.roi_align(x, rois, 2, 1.0, 0, 'max')
