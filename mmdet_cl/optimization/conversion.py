"""Conversion of a model's modules to faster equivalents."""

from typing import Any

import torch
from mmdet.models.dense_heads import CenterNetHead, CornerHead
from mmdet.models.roi_heads.mask_heads import GridHead
from torch import Tensor, nn

from .blocks import FUSED_TYPES
from .onednn_bugs import fails_in_channels_last
from .winograd import WinogradConv2d, supports_winograd


def _to_contiguous(x: Any) -> Any:
    if isinstance(x, Tensor) and x.is_floating_point():
        return (x.float() if x.dtype == torch.bfloat16 else x).contiguous()
    return x


def _make_inputs_contiguous(module: nn.Module, args: tuple) -> tuple:
    return tuple(map(_to_contiguous, args))


def _make_output_contiguous(module: nn.Module, args: Any, output: Any) -> Any:
    return _to_contiguous(output)


def _convert_layout(module: nn.Module) -> None:
    """Use channels-last, except where a kernel needs contiguous tensors."""
    # mmcv's compiled kernels have no bfloat16, and read any tensor as
    # contiguous without a check. Their children compute their offsets.
    is_mmcv_op = type(module).__module__.startswith('mmcv.ops')
    producers: list = list(module.children()) if is_mmcv_op else []
    if type(module) is CenterNetHead:  # it decodes through `view`
        producers = [module.heatmap_head]
    elif isinstance(module, CornerHead):  # likewise
        producers = [*module.tl_heat, *module.br_heat]
    elif isinstance(module, GridHead):
        producers = [module.deconv2]
    for producer in producers:
        if _make_output_contiguous not in producer._forward_hooks.values():
            producer.register_forward_hook(_make_output_contiguous)
    if is_mmcv_op or fails_in_channels_last(module):
        if _make_inputs_contiguous not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_make_inputs_contiguous)
    # Not other subclasses of Conv2d: some reshape their weight with `view`.
    elif type(module) in (nn.Conv2d, WinogradConv2d) or isinstance(
        module, nn.ConvTranspose2d
    ):
        module.to(memory_format=torch.channels_last)  # type: ignore


def convert_modules(module: nn.Module) -> Any:
    """Return ``module`` with channels-last, fused and Winograd layers.

    As in torch's ``convert_sync_batchnorm``, children are replaced in place,
    and the root only in the result. A detector keeps its type, parameters
    keep their identities and names, and shared modules stay shared.
    """
    return _convert_recursively(module, {})


def _convert_recursively(module: nn.Module, memo: dict) -> nn.Module:
    converted = module
    fused_type = FUSED_TYPES.get(type(module))
    if supports_winograd(module):
        fused_type = WinogradConv2d
    if fused_type and 'forward' not in vars(module):
        # The constructor would allocate new parameters.
        converted = memo.setdefault(module, object.__new__(fused_type))
        converted.__setstate__(vars(module))
    _convert_layout(converted)
    for name, child in converted._modules.items():
        if child is not None:
            converted._modules[name] = _convert_recursively(child, memo)
    return converted
