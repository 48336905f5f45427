"""Training at changing input sizes."""

import random

import torch
from mmdet.models.data_preprocessors import BatchSyncRandomResize
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.logging import MessageHub
from torch import Tensor


@MODELS.register_module()
class BatchSquareResize(BatchSyncRandomResize):
    """Resizes square batches to a side that changes every ``interval``.

    The side depends only on the iteration, so ranks agree without
    communication, and resuming does not change the sequence.
    """

    def forward(
        self, inputs: Tensor, data_samples: SampleList
    ) -> tuple[Tensor, SampleList]:
        self._input_size = self._get_random_size(1.0, inputs.device)
        return super().forward(inputs, data_samples)

    def _get_random_size(
        self, aspect_ratio: float, device: torch.device
    ) -> tuple[int, int]:
        iteration = MessageHub.get_current_instance().get_info('iter')
        rng = random.Random(iteration // self._interval)
        side = self._size_divisor * rng.randint(*self._random_size_range)
        return side, side
