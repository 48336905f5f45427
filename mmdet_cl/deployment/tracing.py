"""Patches under which a trace of ``predict`` is valid for every image.

A trace records one path through Python code, and Python numbers as constants.
The patches keep mmdet's own decoding on its general path, whatever the example
image contains. They are process-wide while :func:`patch_for_tracing` is open.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from mmcv.ops.deform_conv import DeformConv2dFunction
from mmcv.ops.modulated_deform_conv import ModulatedDeformConv2dFunction
from mmdet.models.dense_heads import CenterNetHead, YOLOXHead, tood_head
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.task_modules.coders import delta_xywh_bbox_coder
from mmdet.models.utils import misc
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from ..models.detectors import frozen_branch
from .suppression import convert_test_cfg

_SENTINEL = -1  # the score and the label of a placeholder detection


def _create_tensor(reference: Tensor, data: Any, **kwargs: Any) -> Tensor:
    """``new_tensor`` that keeps traced values in ``data`` variable."""
    dtype = kwargs.get('dtype', reference.dtype)
    if isinstance(data, Tensor):
        return data.to(dtype)
    if isinstance(data, list | tuple) and any(map(torch.is_tensor, data)):
        return torch.stack([_create_tensor(reference, x) for x in data]).to(
            dtype
        )
    return reference.new_tensor(data, **kwargs)


def _sort(
    values: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Tensor, Tensor]:
    """Sort (N,) ``values`` with ONNX's TopK: stable, but only for N > 0."""
    keys = values.float() if descending else -values.float()
    keys = F.pad(keys, (0, 1), value=-torch.inf)
    order = keys.topk(keys.size(0)).indices[:-1]
    return values[order], order


_REPLACEMENTS: dict[Callable, Callable] = {
    Tensor.__deepcopy__: lambda tensor, memo: tensor,  # of metainfo
    Tensor.new_tensor: _create_tensor,
    Tensor.sort: _sort,
    Tensor.argsort: lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    Tensor.__iand__: Tensor.__and__,
    Tensor.__ior__: Tensor.__or__,
    Tensor.mT.__get__: lambda tensor: tensor.transpose(-2, -1),  # type: ignore
}
# mmdet applies these to slices, and the exporter would drop the writes.
_OUT_OF_PLACE: dict[Callable, Callable] = {
    Tensor.clamp_: Tensor.clamp,
    Tensor.sigmoid_: Tensor.sigmoid,
}


class _TraceableFunctions(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _OUT_OF_PLACE:
            # The exporter turns a slice and its copy_ into an assignment only
            # if both have the same Python stack, so both run on the last line.
            result = _OUT_OF_PLACE[func](*args, **(kwargs or {}))
            func, args, kwargs = Tensor.copy_, (args[0], result), None
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def _post_process_boxes(
    head: Any,
    original: Callable,
    results: InstanceData,
    cfg: ConfigDict,
    *args: Any,
    **kwargs: Any,
) -> InstanceData:
    """Call ``_bbox_post_process`` with an empty and a valid sentinel box.

    So it skips neither its size filter nor NMS. With the lowest score, a
    sentinel suppresses and displaces nothing.
    """
    side = 16.0 * (max(cfg.get('min_bbox_size', 0), 0) + 1)
    sentinels = dict(
        bboxes=torch.tensor([[0, 0, 0, 0], [0, 0, side, side]]),
        scores=torch.full((2,), float(_SENTINEL)),
        labels=torch.full((2,), _SENTINEL),
        score_factors=torch.ones(2),
    )
    padded = InstanceData(
        **{key: torch.cat([x, sentinels[key]]) for key, x in results.items()}
    )
    results = original(head, padded, convert_test_cfg(cfg), *args, **kwargs)
    return results[results.labels != _SENTINEL]


def _suppress_centers(
    head: Any, original: Callable, dets: Tensor, labels: Tensor, cfg: Any
) -> tuple[Tensor, Tensor]:
    """Call CenterNet's ``_bboxes_nms`` with a sentinel, so that NMS runs."""
    dets = torch.cat([dets, torch.tensor([[0.0, 0, 1, 1, _SENTINEL]])])
    labels = torch.cat([labels, torch.tensor([_SENTINEL])])
    dets, labels = original(head, dets, labels, convert_test_cfg(cfg))
    return dets[labels != _SENTINEL], labels[labels != _SENTINEL]


def _decode_deltas(
    original: Callable, rois: Tensor, deltas: Tensor, *args: Any
) -> Tensor:
    """Call ``delta2bbox`` with an extra row: it returns early on none."""
    rois, deltas = (F.pad(x, (0, 0, 0, 1)) for x in (rois, deltas))
    return original(rois, deltas, *args)[:-1]


def _get_length(value: Any) -> Any:
    """``len`` that keeps the number of detections variable."""
    is_detections = isinstance(value, InstanceData)
    return value.scores.size(0) if is_detections else len(value)


def _compute_geometric_mean(x: Tensor, y: Tensor) -> Tensor:
    """TOOD's ``sigmoid_geometric_mean``, without its custom gradient."""
    return (x.sigmoid() * y.sigmoid()).sqrt()


def _sample_deformably(*args: Any) -> Tensor:
    """Call ``deform_conv2d`` for TOOD, whose group counts are traced sizes."""
    return DeformConv2dFunction.apply(*args[:3], *map(int, args[3:]))


def _emit_deform_conv(graph: Any, inputs: list, *options: Any) -> Any:
    stride, padding, dilation, groups, offset_groups = options[:5]
    return graph.op(
        'DeformConv',
        *inputs,
        strides_i=_pair(stride),
        pads_i=_pair(padding) * 2,
        dilations_i=_pair(dilation),
        group_i=groups,
        offset_group_i=offset_groups,
    )


def _emit_plain_deform_conv(
    graph: Any, x: Any, offset: Any, weight: Any, *options: Any
) -> Any:
    return _emit_deform_conv(graph, [x, weight, offset], *options)


def _emit_modulated_deform_conv(
    graph: Any, x: Any, offset: Any, mask: Any, weight: Any, *options: Any
) -> Any:
    bias, *rest = options
    if bias is None:  # the exporter's notation for an omitted input
        bias = graph.op('prim::Constant')
        bias.setType(torch.OptionalType.ofTensor())
    return _emit_deform_conv(graph, [x, weight, offset, bias, mask], *rest)


@contextmanager
def patch_deform_conv() -> Iterator[None]:
    """Export mmcv's deformable convolutions as the standard operator."""
    with (
        patch.object(
            DeformConv2dFunction, 'symbolic', _emit_plain_deform_conv
        ),
        patch.object(
            ModulatedDeformConv2dFunction,
            'symbolic',
            _emit_modulated_deform_conv,
        ),
    ):
        yield


@contextmanager
def patch_for_tracing() -> Iterator[None]:
    """Make the code that runs inside the context traceable."""
    methods: list[tuple[type, str, Callable]] = [
        (BaseDenseHead, '_bbox_post_process', _post_process_boxes),
        (YOLOXHead, '_bbox_post_process', _post_process_boxes),
        (CenterNetHead, '_bboxes_nms', _suppress_centers),
    ]
    coder = delta_xywh_bbox_coder
    replacements = [
        *(
            (owner, name, partialmethod(wrapper, getattr(owner, name)))
            for owner, name, wrapper in methods
        ),
        (coder, 'delta2bbox', partial(_decode_deltas, coder.delta2bbox)),
        (tood_head, 'deform_conv2d', _sample_deformably),
        (tood_head, 'sigmoid_geometric_mean', _compute_geometric_mean),
        # In filter_scores_and_topk: min(topk, a traced count), as a slice end.
        (misc, 'min', lambda topk, count: topk),
        (frozen_branch, 'len', _get_length),
        # mmdet's export branches import a module that mmdet 3 lacks.
        (torch.onnx, 'is_in_onnx_export', lambda: False),
    ]
    with ExitStack() as stack, _TraceableFunctions():
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        yield
