"""Conversion of a detector to an ONNX model, from image to final boxes."""

import io
import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import onnx
import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from ..engine.inference import Detector
from ..optimization.blocks import FUSED_TYPES
from ..optimization.winograd import WinogradConv2d
from ..utils.errors import InputError
from ..version import __version__
from .preprocessing import Preprocessor
from .sample_images import generate_image
from .support import get_heads
from .tracing import patch_deform_conv, patch_for_tracing

OPSET = 19  # the first with DeformConv
INPUT_NAME = 'image'
OUTPUT_NAMES = ('boxes', 'scores', 'labels')
# The values of the graph that hold the heads' maps, before any threshold.
RAW_PREFIX = 'head_output_'
# An unusual aspect ratio, so that the check detects sizes fixed by the trace.
_EXAMPLE_SIZE = (331, 397)


def use_standard_layers(model: nn.Module) -> None:
    """Turn off the fast path and mixed precision of ``model``, in place."""
    module: Any
    for module in model.modules():
        if type(module) in (*FUSED_TYPES.values(), WinogradConv2d):
            module.__class__ = type(module).__bases__[-1]
        for name, value in dict(precision='float32', optimize=False).items():
            if hasattr(module, name):
                setattr(module, name, value)


@contextmanager
def _record_head_outputs(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that receives the maps that each head decodes."""
    maps: list[Tensor] = []

    def record_and_decode(decode: Any, *args: Any, **kwargs: Any) -> Any:
        for levels in args:
            if isinstance(levels, list | tuple):
                maps.extend(x.clone() for x in levels if torch.is_tensor(x))
        return decode(*args, **kwargs)

    with ExitStack() as stack:
        for head in get_heads(model):
            wrapper = partial(record_and_decode, head.predict_by_feat)
            stack.enter_context(patch.object(head, 'predict_by_feat', wrapper))
        yield maps


def predict_tensors(
    detector: Detector, inputs: Tensor, sample: DetDataSample
) -> tuple[Tensor, ...]:
    """Return one image's boxes, scores and labels, then the heads' maps."""
    with _record_head_outputs(detector.model) as maps:
        (sample,) = detector.model.predict(inputs, [sample], rescale=True)
    found = sample.pred_instances
    # A head may have more outputs than the checkpoint has class names.
    found = found[found.labels < len(detector.classes)]
    return found.bboxes, found.scores, found.labels, *maps


class _EndToEndDetector(nn.Module):
    def __init__(self, detector: Detector, preprocessor: Preprocessor) -> None:
        super().__init__()
        self.detector = detector
        self.model = detector.model  # registers the weights
        self.preprocessor = preprocessor

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        with patch_for_tracing():
            inputs, meta = self.preprocessor(image)
            sample = DetDataSample(metainfo=meta)
            return predict_tensors(self.detector, inputs, sample)


@contextmanager
def _wrap_conversion_errors(model_name: str) -> Iterator[None]:
    try:
        # On failure, the exporter would print the whole graph.
        with patch.object(torch._C, '_jit_set_onnx_log_enabled'):
            yield
    except RuntimeError as error:  # such as an operator that ONNX lacks
        reason = str(error).strip().partition('\n')[0][:300]
        raise InputError(f'Cannot export {model_name}: {reason}') from error


def convert_detector(
    detector: Detector, preprocessor: Preprocessor
) -> onnx.ModelProto:
    """Trace ``preprocessor`` and a CPU ``detector`` into one ONNX model."""
    buffer: Any = io.BytesIO()
    with (
        torch.no_grad(),
        warnings.catch_warnings(),
        patch_deform_conv(),
        _wrap_conversion_errors(type(detector.model).__name__),
    ):
        # The tracer warns of every shape assertion. The check of the result
        # detects the constants that matter.
        warnings.simplefilter('ignore')
        # torch.export rejects InstanceData, which calls len() on detections.
        torch.onnx.export(
            _EndToEndDetector(detector, preprocessor).eval(),
            (torch.from_numpy(generate_image(*_EXAMPLE_SIZE)),),
            buffer,
            input_names=[INPUT_NAME],
            output_names=list(OUTPUT_NAMES),
            dynamic_axes={INPUT_NAME: {0: 'height', 1: 'width'}},
            opset_version=OPSET,
            dynamo=False,
            autograd_inlining=False,
        )
    proto = onnx.load_from_string(buffer.getvalue())
    _declare_outputs(proto.graph)
    _allow_empty_reshapes(proto.graph)
    proto.producer_name, proto.producer_version = 'mmdet-cl', __version__
    onnx.helper.set_model_props(
        proto, dict(classes=json.dumps(detector.classes))
    )
    return proto


def _declare_outputs(graph: onnx.GraphProto) -> None:
    """Keep the detections as outputs, and name the heads' maps."""
    for index, output in enumerate(graph.output[len(OUTPUT_NAMES) :]):
        graph.node.append(
            onnx.helper.make_node(
                'Identity', [output.name], [f'{RAW_PREFIX}{index}']
            )
        )
    types = onnx.TensorProto
    del graph.output[:]
    dtypes = types.FLOAT, types.FLOAT, types.INT64
    for name, dtype in zip(OUTPUT_NAMES, dtypes):
        shape: list = ['count', 4] if name == 'boxes' else ['count']
        graph.output.append(
            onnx.helper.make_tensor_value_info(name, dtype, shape)
        )


def _allow_empty_reshapes(graph: onnx.GraphProto) -> None:
    """Make a computed size of 0 mean 0, not "copy the input's size"."""
    computed = {x.output[0] for x in graph.node if x.op_type == 'Concat'}
    for node in graph.node:
        if node.op_type == 'Reshape' and node.input[1] in computed:
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute('allowzero', 1))
