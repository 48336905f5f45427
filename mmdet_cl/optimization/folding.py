"""A convolution, its batch norm, a shortcut and an activation, fused.

torch's ``fuse_conv_bn_eval`` detaches the weights and changes the state dict.
Only ``torch.compile`` reaches oneDNN's fused kernels, and it needs a C++
compiler and a recompilation for each input size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.precision import disable_autocast, get_autocast_dtype
from .onednn_bugs import fails_in_bfloat16
from .winograd import WinogradConv2d, is_winograd_faster

_BATCH_NORMS = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
_prepared: ContextVar[dict | None] = ContextVar('prepared', default=None)
get_prepared_weights = _prepared.get


@contextmanager
def use_prepared_weights(prepared: dict) -> Iterator[None]:
    """Disable gradients, and cache folded, cast and packed weights.

    Args:
        prepared: The cache. Pass a new dict once any weight has changed.
    """
    token = _prepared.set(prepared)
    try:
        with torch.no_grad():
            yield
    finally:
        _prepared.reset(token)


def run_conv_norm(
    x: Tensor,
    conv: Any,
    norm: Any = None,
    activation: str = 'none',
    residual: Tensor | None = None,
) -> Tensor:
    """Return ``activation(norm(conv(x)) + residual)``, less absent parts.

    Args:
        x: (B, C, H, W) input.
        conv: Any convolution. Only those of torch are folded.
        norm: Any norm layer. Only a batch norm in eval mode is folded.
        activation: ``'none'``, ``'relu'`` or ``'swish'``, as oneDNN has them.
        residual: A tensor of the output's shape.
    """
    if fails_in_bfloat16(conv, x):
        with disable_autocast(x.device):
            y = conv(x.float()).bfloat16()
    elif not _is_foldable(conv) or _has_hooks(norm):
        y = conv(x)
    elif (prepared := _prepared.get()) is not None:
        if norm is None or _is_frozen(norm):
            return _run_prepared(prepared, x, conv, norm, activation, residual)
        y = _run_prepared(prepared, x, conv)
    elif _is_frozen(norm) and _is_folding_cheaper(x, conv):
        # Autograd then does not save the norm's input.
        y, norm = conv._conv_forward(x, *_fold_norm(conv, norm)), None
    else:
        y = conv(x)
    return _activate(y if norm is None else norm(y), activation, residual)


def _has_hooks(layer: nn.Module | None) -> bool:
    """Return whether ``layer`` must be called, unfused, for its hooks."""
    return layer is not None and bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or 'forward' in vars(layer)
    )


def _is_foldable(conv: Any) -> bool:
    return (
        type(conv) in (nn.Conv2d, WinogradConv2d)
        and conv.padding_mode == 'zeros'
        and not isinstance(conv.padding, str)
        and not _has_hooks(conv)
    )


def _is_frozen(norm: Any) -> bool:
    return (
        getattr(type(norm), 'forward', None) in _BATCH_NORMS
        and not norm.training
        and norm.running_mean is not None
    )


def _is_folding_cheaper(x: Tensor, conv: nn.Conv2d) -> bool:
    """Return whether the output has at least as many values as the weight."""
    pixels = x.numel() / (x.size(1) * conv.stride[0] * conv.stride[1])
    return pixels * conv.out_channels >= conv.weight.numel()


def _fold_norm(conv: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor | None]:
    if norm is None:
        return conv.weight, conv.bias
    scale = (norm.running_var + norm.eps).rsqrt()
    if norm.affine:
        scale = scale * norm.weight
    bias = (0 if conv.bias is None else conv.bias) - norm.running_mean
    bias = scale * bias + norm.bias if norm.affine else scale * bias
    return conv.weight * scale[:, None, None, None], bias


def _activate(y: Tensor, activation: str, residual: Tensor | None) -> Tensor:
    if residual is not None:
        y += residual
    if activation == 'swish':
        return F.silu(y)
    return y.relu_() if activation == 'relu' else y


def _supports_onednn(x: Tensor) -> bool:
    """Return whether oneDNN's fused kernels accept ``x``."""
    return (
        x.device.type == 'cpu'
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith('AVX')
        and (
            x.dtype == torch.float32
            or x.dtype == torch.bfloat16
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    )


def _run_prepared(
    prepared: dict,
    x: Tensor,
    conv: Any,
    norm: Any = None,
    activation: str = 'none',
    residual: Tensor | None = None,
) -> Tensor:
    x = x.to(get_autocast_dtype(x.device) or x.dtype)
    use_winograd = type(conv) is WinogradConv2d and (
        is_winograd_faster(x, conv.weight)
    )
    use_onednn = not use_winograd and _supports_onednn(x)
    # oneDNN's layout suits one shape, and is slow to convert for another.
    pack = use_onednn and prepared.setdefault((conv, norm), x.shape) == x.shape
    geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
    key = (conv, norm, x.dtype, pack)
    if key not in prepared:
        weight, bias = _fold_norm(conv, norm)
        weight = weight.to(x.dtype)
        if pack:
            weight = torch.ops.mkldnn._reorder_convolution_weight(
                weight, *geometry, x.shape
            )
        prepared[key] = weight, None if bias is None else bias.to(x.dtype)
    if not use_onednn:
        return _activate(
            conv._conv_forward(x, *prepared[key]), activation, residual
        )
    kernel = torch.ops.mkldnn._convolution_pointwise
    args = (*prepared[key], *geometry)
    post_op: tuple = (activation, [], None)
    x = x.contiguous(memory_format=torch.channels_last)
    if residual is None:
        return kernel.default(x, *args, *post_op)
    return kernel.binary(x, residual.to(x), *args, 'add', 1.0, *post_op)
