"""The model that a config and a checkpoint describe together."""

import copy
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.model import revert_sync_batchnorm

from ..checkpoints import Checkpoint
from ..config import StepSpec
from ..config.composite import build_composite_config, is_composite
from ..config.expansion import build_student_config, select_step_values
from ..models.adapters import get_adapter_class, has_adapter
from ..models.detector_config import (
    load_weights_strictly,
    remove_pretrained_init,
    set_num_classes,
)
from ..structures.label_maps import count_labels
from ..structures.scenario import Scenario
from ..utils.config_dicts import get_type_name, iterate_dicts
from ..utils.errors import InputError, wrap_config_errors

# The arguments of a DistillationDetector that its student does not take.
_TRAINING_KEYS = (
    'detector_type', 'terms', 'fresh', 'fast_path', 'freeze_backbone',
)  # fmt: skip


def resolve_model_config(cfg: Config, checkpoint: Checkpoint) -> dict:
    """Return the detector's config, at the checkpoint's step if it has one."""
    base = copy.deepcopy(cfg.to_dict())
    model, continual = base['model'], base.get('continual') or {}
    if get_type_name(model) == 'DistillationDetector':
        student = {k: x for k, x in model.items() if k not in _TRAINING_KEYS}
        return dict(student, type=model['detector_type'])
    if 'scenario' not in continual:
        return model
    scenario = Scenario.build(continual['scenario'])
    for step in range(len(scenario.steps)):
        if tuple(scenario.seen_classes(step)) == checkpoint.classes:
            spec = StepSpec.from_config(dict(continual, step=step))
            model = select_step_values(
                model, step if spec.from_previous else 0
            )
            if step and spec.method.branch:
                steps = scenario.steps[: step + 1]
                return build_composite_config(model, steps, spec.method.branch)
            return build_student_config(model, spec)
    return select_step_values(model, 0)


def _build_model(model_cfg: dict) -> Any:
    model_cfg = ConfigDict(copy.deepcopy(model_cfg))
    remove_pretrained_init(model_cfg)
    with wrap_config_errors(), torch.random.fork_rng(devices=[]):
        return revert_sync_batchnorm(MODELS.build(model_cfg))


def get_class_count(model_cfg: dict) -> int | None:
    """Return the ``num_classes`` of the box head, if the config states it."""
    heads = [model_cfg.get(key) for key in ('bbox_head', 'roi_head')]
    counts = (part.get('num_classes') for part in iterate_dicts(heads))
    return next(filter(None, counts), None)


def _has_same_shapes(model: Any, checkpoint: Checkpoint) -> bool:
    return all(
        checkpoint.weights.get(key, tensor).shape == tensor.shape
        for key, tensor in model.state_dict().items()
    )


def build_trained_model(
    cfg: Config, checkpoint: Checkpoint, names_given: bool = False
) -> tuple[dict, Any]:
    """Return the model's config, and the model with ``checkpoint`` loaded.

    Args:
        cfg: A config with a ``model``. The checkpoint's number of classes
            overrides its ``num_classes``.
        checkpoint: The weights and the class names.
        names_given: Whether the user gave those names. Only stored names may
            be fewer than the outputs, since they are known to be the first.
    """
    model_cfg = resolve_model_config(cfg, checkpoint)
    model, name_count = _build_model(model_cfg), len(checkpoint.classes)
    output_count: int | None = None
    if is_composite(model_cfg):
        output_count = count_labels(model_cfg)
    elif _has_same_shapes(model, checkpoint):
        output_count = get_class_count(model_cfg)
    else:
        if has_adapter(model_cfg):
            adapter = get_adapter_class(model_cfg)
            adapter.set_classes(model_cfg, checkpoint.classes)
        else:
            set_num_classes(model_cfg, name_count)
        model = _build_model(model_cfg)
    load_weights_strictly(model, checkpoint.weights, checkpoint.path)
    if output_count and (
        output_count < name_count or names_given and output_count > name_count
    ):
        raise InputError(
            f'{checkpoint.path} has {output_count} classes, but {name_count} '
            'class names. List all of them with --old-classes.'
        )
    return model_cfg, model
