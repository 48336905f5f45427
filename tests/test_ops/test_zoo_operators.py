"""Operators of single zoo detectors, against loops over their definitions."""

import itertools
import math

import mmcv._ext
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from mmcv import ops
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(
    not mmcv._ext.__file__.endswith('.py'),
    reason='compiled mmcv has most of these only for GPUs',
)
# Inside the map, across its border, outside it, and empty.
ROIS = torch.tensor(
    [
        [1, 1.3, 2.1, 13.4, 11.2],
        [0, -5.2, -3.1, 8.3, 19.7],
        [0, 40.0, 40.0, 50.0, 50.0],
        [1, 6.0, 6.0, 4.0, 4.0],
    ],
    dtype=torch.float64,
)


def build_inputs(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(
            shape, dtype=torch.float64, generator=generator
        ).requires_grad_()
        for shape in shapes
    ]


def assert_same_values_and_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    (gradient,) = build_inputs(actual.shape)
    assert_close(
        torch.autograd.grad(actual, inputs, gradient),
        torch.autograd.grad(expected, inputs, gradient),
    )


@pytest.mark.parametrize('kernel, groups, scale', [(3, 2, 2), (5, 1, 3)])
def test_carafe(kernel, groups, scale):
    size = 2 * scale, 3 * scale
    x, masks = build_inputs((2, 4, 2, 3), (2, groups * kernel**2, *size))
    padded = F.pad(x, [kernel // 2] * 4)
    expected = torch.zeros(2, 4, *size, dtype=x.dtype)
    for channel, row, column in itertools.product(*map(range, (4, *size))):
        top, left = row // scale, column // scale
        patch = padded[:, channel, top : top + kernel, left : left + kernel]
        weights = masks[..., row, column].view(2, groups, kernel, kernel)
        products = patch * weights[:, channel // (4 // groups)]
        expected[:, channel, row, column] = products.sum(dim=(1, 2))
    actual = ops.carafe(x, masks, kernel, groups, scale)
    assert_same_values_and_gradients(actual, expected, [x, masks])


def test_roi_pool():
    (x,) = build_inputs((2, 3, 7, 8))
    expected = torch.zeros(len(ROIS), 3, 2, 3, dtype=x.dtype)

    def get_bin(start, end, index, count):
        step = (end + 1 - start) / 2 / count
        low = math.floor(start / 2 + index * step)
        high = math.ceil(start / 2 + (index + 1) * step) if step > 0 else 0
        return slice(max(low, 0), max(high, 0))

    for index, row, column in itertools.product(*map(range, (4, 2, 3))):
        image, x1, y1, x2, y2 = ROIS[index].tolist()
        cells = x[
            int(image), :, get_bin(y1, y2, row, 2), get_bin(x1, x2, column, 3)
        ]
        if cells.numel():
            expected[index, :, row, column] = cells.amax(dim=(1, 2))
    actual = ops.roi_pool(x, ROIS, (2, 3), 0.5)
    assert_same_values_and_gradients(actual, expected, [x])


@pytest.mark.parametrize('sampling_ratio', [0, 2])
def test_deformable_roi_pooling_is_roi_align_of_moved_boxes(sampling_ratio):
    x, offset = build_inputs((2, 3, 7, 8), (len(ROIS), 2, 2, 3))

    def pool(x, offset):
        return ops.deform_roi_pool(
            x, ROIS, offset, (2, 3), 0.5, sampling_ratio, 0.1
        )

    def align(rois):
        return torchvision.ops.roi_align(
            x, rois, (2, 3), 0.5, sampling_ratio, aligned=True
        )

    assert_same_values_and_gradients(pool(x, None), align(ROIS), [x])
    expected = torch.zeros(len(ROIS), 3, 2, 3, dtype=x.dtype)
    for row, column in itertools.product(range(2), range(3)):
        shift = offset.detach()[..., row, column] * (
            ROIS[:, 3:] - ROIS[:, 1:3]
        )
        moved = ROIS + F.pad(0.1 * shift.repeat(1, 2), (1, 0))
        expected[..., row, column] = align(moved)[..., row, column]
    assert_same_values_and_gradients(pool(x, offset), expected, [x])
    assert torch.autograd.gradcheck(lambda o: pool(x.detach(), o), [offset])


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_modulated_deformable_roi_pooling_starts_at_half_of_roi_align(dtype):
    layer = ops.ModulatedDeformRoIPoolPack((2, 2), 3, 8).to(dtype)
    x = torch.full((1, 3, 6, 6), 4, dtype=dtype, requires_grad=True)
    output = layer(x, torch.tensor([[0.0, 1, 1, 5, 5]]))
    output.sum().backward()
    assert (output == 2).all()
    assert (x.grad[..., 1:5, 1:5] == 0.125).all()


@pytest.mark.parametrize('kernel, padding', [(1, 0), ((3, 5), (1, 2))])
def test_masked_convolution(kernel, padding):
    layer = ops.MaskedConv2d(3, 4, kernel, padding=padding)
    x = torch.randn(1, 3, 5, 6)
    mask = (torch.arange(30) % 4 < 2).view(1, 5, 6)
    expected = F.conv2d(x, layer.weight, layer.bias, padding=padding) * mask
    assert_close(layer(x, mask), expected)


def test_nms_match_includes_the_threshold():
    dets = torch.tensor(
        [
            [0, 0, 10, 5, 0.5],  # IoU 0.5 with the next
            [0, 0, 10, 10, 0.9],
            [0, 0, 10, 4, 0.7],  # IoU 0.4 with it, and 0.8 with the first
            [3, 3, 3, 3, 0.1],
        ]
    )
    groups = ops.nms_match(dets, 0.5)
    assert [group.tolist() for group in groups] == [[1, 0], [2], [3]]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(0, 30))
def test_nms_match_partitions_boxes_by_the_result_of_nms(seed, count):
    values = torch.rand(
        count, 5, generator=torch.Generator().manual_seed(seed)
    )
    values[:, 2:4] += values[:, :2] + 0.5
    groups = [x.tolist() for x in ops.nms_match(values, 0.3)]
    kept = torchvision.ops.nms(values[:, :4], values[:, 4], 0.3)
    assert [group[0] for group in groups] == kept.tolist()
    assert sorted(itertools.chain(*groups)) == list(range(count))


def test_corner_pooling_and_point_sampling_need_no_kernel():
    x = torch.tensor([[[[1.0, 3, 2], [0, 5, 4]]]])
    assert ops.CornerPool('left')(x)[0, 0].tolist() == [[3, 3, 2], [5, 5, 4]]
    assert ops.point_sample(x, torch.tensor([[[0.5, 0.5]]])).item() == 4


def test_deformable_sac_with_zero_offsets_equals_plain_sac():
    deformable = ops.SAConv2d(2, 2, 3, padding=1, use_deform=True, bias=False)
    plain = ops.SAConv2d(2, 2, 3, padding=1, bias=False)
    torch.nn.init.constant_(deformable.switch.bias, 0.5)
    plain.load_state_dict(deformable.state_dict(), strict=False)
    x = torch.randn(1, 2, 7, 7, dtype=torch.float64, requires_grad=True)
    assert_same_values_and_gradients(
        deformable.double()(x), plain.double()(x), [x]
    )
