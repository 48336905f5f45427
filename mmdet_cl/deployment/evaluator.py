"""Running an ONNX model without onnxruntime.

``onnx.reference`` interprets the graph. Its operators that loop over pixels or
boxes in Python take minutes, so the classes here replace them with torch's
kernels. The evaluator selects them by class name.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
import torchvision
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import Tensor


class _TorchOperator(OpRun):
    """An operator whose ``compute`` takes and returns tensors."""

    compute: Any

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[np.ndarray]:
        tensors = [x if x is None else torch.tensor(x) for x in inputs]
        return (self.compute(*tensors, **attributes).numpy(),)


def _pad(x: Tensor, pads: Sequence[int] | None, value: float = 0) -> Tensor:
    top, left, bottom, right = pads or (0, 0, 0, 0)
    return F.pad(x, (left, right, top, bottom), value=value)


class Conv(_TorchOperator):
    def compute(
        self, x: Tensor, weight: Tensor, bias: Any = None, **options: Any
    ) -> Tensor:
        return F.conv2d(
            _pad(x, options['pads']),
            weight,
            bias,
            stride=options['strides'],
            dilation=options['dilations'],
            groups=options['group'],
        )


class DeformConv(_TorchOperator):
    def compute(
        self,
        x: Tensor,
        weight: Tensor,
        offset: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        return torchvision.ops.deform_conv2d(
            _pad(x, options['pads']),
            offset,
            weight,
            bias,
            options['strides'],
            dilation=options['dilations'],
            mask=mask,
        )


class MaxPool(_TorchOperator):
    def compute(self, x: Tensor, **options: Any) -> Tensor:
        return F.max_pool2d(
            _pad(x, options['pads'], -torch.inf),
            options['kernel_shape'],
            options['strides'],
            dilation=options['dilations'] or 1,
            ceil_mode=bool(options['ceil_mode']),
        )


class Erf(_TorchOperator):
    compute = staticmethod(torch.erf)


class RoiAlign(_TorchOperator):
    def compute(
        self, x: Tensor, boxes: Tensor, indices: Tensor, **options: Any
    ) -> Tensor:
        return torchvision.ops.roi_align(
            x,
            torch.cat([indices[:, None].to(boxes), boxes], dim=1),
            (options['output_height'], options['output_width']),
            float(options['spatial_scale']),
            options['sampling_ratio'],
            options['coordinate_transformation_mode'] == 'half_pixel',
        )


class NonMaxSuppression(_TorchOperator):
    def compute(
        self,
        boxes: Tensor,
        scores: Tensor,
        limit: Tensor,
        iou_threshold: Tensor,
        **options: Any,
    ) -> Tensor:
        # The exporter emits it for one image and one class.
        keep = torchvision.ops.nms(
            boxes[0], scores[0, 0], iou_threshold.item()
        )
        return F.pad(keep[: int(limit), None], (2, 0))


class Evaluator(ReferenceEvaluator):
    """Runs ``proto``, keeping only the values that later nodes read."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__(proto, new_ops=[*_TorchOperator.__subclasses__()])

    def compute_values(self, inputs: dict) -> dict[str, np.ndarray]:
        """Return the graph's outputs, and the values that no node reads."""
        values = self.rt_inits_ | inputs
        last_readers = {x: node for node in self.rt_nodes_ for x in node.input}
        for node in self.rt_nodes_:
            with np.errstate(all='ignore'):  # a sigmoid may overflow to 0
                outputs = node.run(*(values.get(x) for x in node.input))
            values.update(zip(node.output, outputs))
            for name in set(node.input) - set(self.output_names):
                if last_readers[name] is node:
                    values.pop(name, None)
        return values
