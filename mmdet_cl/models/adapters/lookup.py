"""Choosing a detector's adapter: a registered one, or else the generic one."""

from collections.abc import Mapping
from typing import Any

from mmdet.registry import TASK_UTILS

from ...utils.config_dicts import get_type_name
from .base import HeadAdapter
from .generic import GenericAdapter


def _get_registered_class(head_type: str) -> type[HeadAdapter]:
    # By exact name: a subclass of a head may lay its outputs out differently.
    name = f'{head_type}Adapter'
    return TASK_UTILS.get(name) if name in TASK_UTILS else GenericAdapter


def get_adapter_class(model_cfg: Mapping) -> type[HeadAdapter]:
    """Return the adapter class for the head of ``model_cfg``."""
    head = model_cfg.get('roi_head') or model_cfg.get('bbox_head')
    adapter_class = _get_registered_class(
        get_type_name(head if isinstance(head, Mapping) else model_cfg)
    )
    return (
        adapter_class if adapter_class.supports(model_cfg) else GenericAdapter
    )


def has_adapter(model_cfg: Mapping) -> bool:
    """Return whether ``model_cfg`` has a dedicated adapter, with logits."""
    return get_adapter_class(model_cfg) is not GenericAdapter


def build_adapter(model: Any, model_cfg: dict | None = None) -> HeadAdapter:
    """Build the adapter of the detector ``model``.

    Args:
        model: The detector.
        model_cfg: Its config. Without it, a generic adapter cannot find the
            class tensors.
    """
    head = getattr(model, 'roi_head', getattr(model, 'bbox_head', model))
    if model_cfg is not None:
        adapter_class = get_adapter_class(model_cfg)
    elif getattr(model, 'with_mask', False) or not getattr(
        head, 'use_sigmoid_cls', True
    ):
        adapter_class = GenericAdapter
    else:
        adapter_class = _get_registered_class(type(head).__name__)
    if adapter_class is GenericAdapter:
        return GenericAdapter(model, model_cfg)
    return adapter_class(model)
