"""The frozen model of the previous step."""

import copy
from collections.abc import Mapping, Sequence

import torch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from torch import Tensor

from .adapters import HeadAdapter, build_adapter, get_adapter_class
from .weight_expansion import expand_class_weights


def build_adapted_model(
    model_cfg: dict, classes: Sequence[str]
) -> HeadAdapter:
    """Build ``model_cfg`` for ``classes``, and return the model's adapter."""
    model_cfg = ConfigDict(copy.deepcopy(model_cfg))
    get_adapter_class(model_cfg).set_classes(model_cfg, classes)
    # Methods with and without a teacher must see the same RNG state.
    with torch.random.fork_rng(devices=[]):
        # A copy, since detectors write into the configs of their heads.
        model = revert_sync_batchnorm(MODELS.build(copy.deepcopy(model_cfg)))
    return build_adapter(model, model_cfg)


class Teacher:
    """The previous step's model, frozen and in eval mode.

    It is not an ``nn.Module``, so ``train()``, ``init_weights``, the
    optimizer, DDP and checkpoints do not include it.

    Args:
        model_cfg: The student's config.
        classes: The old classes, in the student's order.
        weights: The previous model's state dict.
        weight_classes: The classes of ``weights``, in row order.
        source: The name of ``weights`` in error messages.
    """

    def __init__(
        self,
        model_cfg: dict,
        classes: Sequence[str],
        weights: Mapping[str, Tensor],
        weight_classes: Sequence[str],
        source: str = 'The previous model',
    ) -> None:
        self.adapter = build_adapted_model(model_cfg, classes)
        self.model = self.adapter.model
        self.num_classes = len(classes)
        expand_class_weights(
            self.adapter, classes, weights, weight_classes, source
        )
        self.model.requires_grad_(False)
        self.model.eval()
