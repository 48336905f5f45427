"""Building any detector from its config, with no adapter."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from torch import Tensor, nn

from ..utils.config_dicts import get_type_name, iterate_dicts
from ..utils.errors import InputError, format_names

# These heads predict objectness, whatever the number of classes.
_CLASS_AGNOSTIC_KEYS = ('backbone', 'neck', 'rpn_head')


def set_num_classes(model_cfg: dict, num_classes: int) -> None:
    """Set every ``num_classes`` in the heads of ``model_cfg``, in place."""
    parts = [
        part
        for key, value in model_cfg.items()
        if key not in _CLASS_AGNOSTIC_KEYS
        for part in iterate_dicts(value)
    ]
    # HTC's semantic head has the stuff classes of another label set.
    semantic_heads = [part.get('semantic_head') for part in parts]
    parts = [x for x in parts if all(x is not y for y in semantic_heads)]
    for part in parts:
        if part.get('num_stuff_classes'):
            raise InputError(
                f'{get_type_name(part)} is not supported: only boxes and '
                'instance masks are learned, not stuff classes.'
            )
    if heads := [part for part in parts if 'num_things_classes' in part]:
        for head in heads:
            head['num_things_classes'] = num_classes
            loss = head.get('loss_cls') or {}
            if weights := loss.get('class_weight'):
                loss['class_weight'] = [1.0] * num_classes + weights[-1:]
        return
    heads = [part for part in parts if 'num_classes' in part]
    for head in heads or [model_cfg.get('bbox_head', {})]:
        if not head:
            raise InputError(
                f'The config of {get_type_name(model_cfg)} has no head with '
                '`num_classes`.'
            )
        loss = head.get('loss_cls') or {}
        if isinstance(weights := loss.get('class_weight'), list | tuple):
            # Any weight after those of the classes is the background's.
            count = head.get('num_classes', len(weights))
            padded = [*weights[:count], *[1.0] * num_classes]
            loss['class_weight'] = [*padded[:num_classes], *weights[count:]]
        head['num_classes'] = num_classes


def remove_pretrained_init(model_cfg: dict) -> None:
    """Remove every reference to pretrained weights, in place."""
    for part in list(iterate_dicts(model_cfg)):
        if isinstance(part.get('pretrained'), str):
            part['pretrained'] = None
        elif part.get('pretrained') is True:  # timm's constructor downloads
            part['pretrained'] = False
        if any(
            # PVT and Swin load a `checkpoint` that has no `type`.
            get_type_name(init_cfg) == 'Pretrained' or 'checkpoint' in init_cfg
            for init_cfg in iterate_dicts(part.get('init_cfg'))
        ):
            part['init_cfg'] = None


def build_detector(model_cfg: dict, num_classes: int) -> Any:
    """Build a detector for ``num_classes``, without advancing torch's RNG.

    Its ``init_weights`` downloads nothing.
    """
    model_cfg = ConfigDict(copy.deepcopy(model_cfg))
    set_num_classes(model_cfg, num_classes)
    remove_pretrained_init(model_cfg)
    with torch.random.fork_rng(devices=[]):
        return MODELS.build(model_cfg)


def load_weights_strictly(
    module: nn.Module, weights: Mapping[str, Tensor], source: str
) -> None:
    """Load ``weights``, which must have exactly the module's keys and shapes.

    Args:
        module: The module to load into.
        weights: A state dict.
        source: The name of the weights in error messages.
    """
    try:
        missing, unexpected = module.load_state_dict(weights, strict=False)
    except RuntimeError as error:  # its second line is the first mismatch
        raise InputError(
            f'{source} has a different architecture, or another number of '
            f'classes than its names: {str(error).splitlines()[1].strip()}'
        ) from None
    for problem, keys in (('lacks', missing), ('also has', unexpected)):
        if keys:
            raise InputError(
                f'{source} has a different architecture: it {problem} '
                f'{format_names(keys, 3)}.'
            )
