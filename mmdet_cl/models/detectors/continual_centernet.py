"""CenterNet with the official test procedure."""

from contextlib import nullcontext
from typing import Any

import torch
from mmdet.models.detectors import CenterNet
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from torch import Tensor

from ...optimization import convert_modules, prediction
from ...utils.precision import autocast, check_precision, disable_autocast


@MODELS.register_module()
class ContinualCenterNet(CenterNet):
    """CenterNet for a :class:`ContinualCenterNetHead`.

    With ``test_cfg.flip_test``, it averages the maps of the image and of its
    flipped copy before decoding. mmdet's ``--tta`` would merge boxes instead.

    Args:
        precision: Of prediction: ``'auto'``, ``'bfloat16'`` or ``'float32'``.
        optimize: Whether to use the fast path, also without ``speed_up``.
        **kwargs: As for mmdet's ``CenterNet``.
    """

    def __init__(
        self, precision: str = 'auto', optimize: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.precision = check_precision(precision)
        self.optimize = optimize
        if optimize:
            convert_modules(self)

    def train(self, mode: bool = True) -> Any:
        if mode:
            prediction.free_prediction_weights(self)
        return super().train(mode)

    def predict(
        self,
        batch_inputs: Tensor,
        batch_data_samples: SampleList,
        rescale: bool = True,
    ) -> SampleList:
        inputs = batch_inputs.contiguous(memory_format=torch.channels_last)
        flip_test = self.test_cfg.get('flip_test', False)
        if flip_test:
            inputs = torch.cat([inputs, inputs.flip(3)])
        weights: Any = nullcontext()
        if self.optimize:
            weights = prediction.use_prediction_weights(self)
        with weights, autocast(self.precision, inputs.device):
            (logits,), (sizes,), (offsets,) = self._forward(inputs)
        if flip_test:
            logits = _average_flipped(logits.sigmoid()).logit()
            sizes = _average_flipped(sizes)
            offsets = offsets[: len(batch_inputs)]
        metas = [sample.metainfo for sample in batch_data_samples]
        with disable_autocast(inputs.device):
            results = self.bbox_head.predict_by_feat(
                [logits], [sizes], [offsets], metas, rescale
            )
        return self.add_pred_to_datasample(batch_data_samples, results)


def _average_flipped(maps: Tensor) -> Tensor:
    original, flipped = maps.chunk(2)
    return (original + flipped.flip(3)) / 2
