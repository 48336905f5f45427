"""The frozen first stages of a ResNet, computed once for two models.

Neither autograd nor ``torch.compile`` can merge them: the student and the
teacher hold equal values in distinct tensors.
"""

import math
from typing import Any, Self

import torch
from torch import Tensor

from .blocks import FusedResNet

# Input pixels per pass on a CPU, so that activations stay in its cache.
_CPU_CHUNK_PIXELS = 2**18
_CHUNKED_STAGES = 3  # in later stages, the weights fill the cache


class FrozenStages:
    """The first ``depth`` stages of ``backbone``, of which the stem is 0."""

    def __init__(self, backbone: Any, depth: int) -> None:
        self.stages = backbone.get_stages()[:depth]
        self.out_indices = sorted(i + 1 for i in backbone.out_indices)

    @classmethod
    def find_shared(cls, *detectors: Any) -> Self | None:
        """Return the stages that are frozen and equal in all ``detectors``."""
        first, *others = backbones = [x.backbone for x in detectors]
        if any(type(x) is not FusedResNet for x in backbones):
            return None
        depth = min(x.frozen_stages for x in backbones) + 1
        trainable = tuple(f'{name}.' for name in first.res_layers[depth - 1 :])
        is_shared = depth > 0 and all(
            key.startswith(trainable) or torch.equal(tensor, weights[key])
            for weights in (x.state_dict() for x in others)
            for key, tensor in first.state_dict().items()
        )
        return cls(first, depth) if is_shared else None

    def __call__(self, inputs: Tensor) -> dict[int, Tensor]:
        """Return the inputs of :meth:`forward_backbone`, by stage index."""
        num_chunks = 1
        if inputs.device.type == 'cpu':
            num_chunks = math.ceil(inputs[:, 0].numel() / _CPU_CHUNK_PIXELS)
        chunks = [
            self._run_remaining_stages(self.stages[:_CHUNKED_STAGES], {-1: x})
            for x in inputs.chunk(num_chunks)
        ]
        outs = chunks[0]
        if len(chunks) > 1:
            outs = {i: torch.cat([x[i] for x in chunks]) for i in outs}
        return self._run_remaining_stages(self.stages, outs)

    def forward_backbone(
        self, detector: Any, outs: dict[int, Tensor]
    ) -> list[Tensor]:
        """Return ``detector.backbone``'s outputs from the trunk's ``outs``."""
        outs = self._run_remaining_stages(detector.backbone.get_stages(), outs)
        return [outs[i] for i in self.out_indices]

    def _run_remaining_stages(self, stages: list, outs: dict) -> dict:
        """Run the stages after those in ``outs``, freeing intermediates."""
        for i in range(max(outs) + 1, len(stages)):
            retained_outputs = {
                k: x for k, x in outs.items() if k in self.out_indices
            }
            outs = retained_outputs | {i: stages[i](outs[i - 1])}
        return outs


class FrozenBackbone:
    """A whole backbone of any type, with the interface of ``FrozenStages``."""

    def __init__(self, backbone: Any) -> None:
        self.backbone = backbone

    def __call__(self, inputs: Tensor) -> Any:
        return self.backbone(inputs)

    def forward_backbone(self, detector: Any, outs: Any) -> list[Tensor]:
        """Return ``outs``, which are ``detector.backbone``'s outputs."""
        return list(outs)
