"""Deformable convolution, plain (v1) and modulated (v2).

torchvision reads kernel size and group counts from the tensors' shapes, so
only stride, padding and dilation are taken from mmcv's ``geometry``.
"""

from torch import Size, Tensor
from torchvision.ops import deform_conv2d

from .gradients import upcast, write_gradients


def _convolve_v1(
    input: Tensor, offset: Tensor, weight: Tensor, geometry: dict[str, int]
) -> Tensor:
    return deform_conv2d(
        upcast(input),
        upcast(offset),
        upcast(weight),
        stride=(geometry['dH'], geometry['dW']),
        padding=(geometry['padH'], geometry['padW']),
        dilation=(geometry['dilationH'], geometry['dilationW']),
    )


def _read_flat_prefix(maps: Tensor, size: Size) -> Tensor:
    """Read (N, C, H, W) ``maps`` as (N, C, *size), as mmcv's kernel does.

    The kernel ignores H and W and indexes each sample's memory by the output
    size. mmdet's DyHead passes larger maps, and its checkpoints depend on
    that flat prefix, which is not a spatial crop.
    """
    if maps.shape[2:] == size:
        return maps
    if maps.shape[2:].numel() < size.numel():
        raise ValueError(
            f'offset and mask of size {tuple(maps.shape[2:])} are smaller '
            f'than the output of size {tuple(size)}.'
        )
    channels = maps.size(1)
    prefix = maps.flatten(1)[:, : channels * size.numel()]
    return prefix.unflatten(1, (channels, *size))


def _convolve_v2(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    output_size: Size,
    geometry: dict[str, int],
) -> Tensor:
    return deform_conv2d(
        upcast(input),
        upcast(_read_flat_prefix(offset, output_size)),
        upcast(weight),
        stride=(geometry['stride_h'], geometry['stride_w']),
        padding=(geometry['pad_h'], geometry['pad_w']),
        dilation=(geometry['dilation_h'], geometry['dilation_w']),
        mask=upcast(_read_flat_prefix(mask, output_size)),
    )


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    *workspace: Tensor,
    **geometry: int,
) -> None:
    output.copy_(_convolve_v1(input, offset, weight, geometry))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **geometry: int,
) -> None:
    write_gradients(
        lambda x, o: _convolve_v1(x, o, weight.detach(), geometry),
        [input, offset],
        grad_output,
        [grad_input, grad_offset],
    )


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    *workspace: Tensor,
    scale: float,
    **geometry: int,
) -> None:
    # The output is linear in the weight, so any weight gives its gradient.
    write_gradients(
        lambda w: _convolve_v1(input.detach(), offset.detach(), w, geometry),
        [grad_weight],
        grad_output * scale,
        [grad_weight],
    )


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    with_bias: bool,
    **geometry: int,
) -> None:
    size = output.shape[2:]
    output.copy_(_convolve_v2(input, weight, offset, mask, size, geometry))
    if with_bias:
        output += bias[:, None, None]


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    with_bias: bool,
    **geometry: int,
) -> None:
    size = grad_output.shape[2:]
    write_gradients(
        lambda x, w, o, m: _convolve_v2(x, w, o, m, size, geometry),
        [input, weight, offset, mask],
        grad_output,
        [grad_input, grad_weight, grad_offset, grad_mask],
    )
    if with_bias:
        grad_bias.copy_(grad_output.sum(dim=(0, 2, 3)))
