"""Removing classes from a model, by dropping its detectors' outputs.

Deleting rows instead would change the other classes wherever they compete, as
under a softmax or in YOLOX, which keeps only each location's best class.
"""

import copy
from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import ConfigDict

from ..config.composite import (
    is_composite,
    remove_incompatible_hooks,
    unwrap_detector_config,
    wrap_detector_config,
)
from ..config.expansion import select_step_values
from ..structures.label_maps import DROPPED, resolve_label_maps
from ..utils.config_dicts import iterate_dicts
from .addition.export import finalize_config
from .addition.history import HISTORY_KEY
from .trained_model import get_class_count


def relabel_model(
    model_cfg: dict, model: Any, mapping: Sequence[int]
) -> tuple[dict, Any]:
    """Return the config and the model in which label i is ``mapping[i]``.

    The result is a plain detector if it needs no branch and drops no output.

    Args:
        model_cfg: The config of a plain detector or of a composite.
        model: That model, with its weights.
        mapping: The new label of each present one, or -1 to remove it.
    """
    if DROPPED not in mapping:
        return model_cfg, model
    detector = model.detector if is_composite(model_cfg) else model
    # A head may have more outputs than its checkpoint has names.
    count = max(len(mapping), get_class_count(model_cfg) or 0)
    cfg = wrap_detector_config(copy.deepcopy(model_cfg), count)

    def map_labels(labels: Sequence[int]) -> list[int]:
        return [
            mapping[x] if 0 <= x < len(mapping) else DROPPED for x in labels
        ]

    base, *branches = map(map_labels, resolve_label_maps(cfg, False))
    cfg['base_labels'] = base
    for branch, labels in zip(cfg['branches'], branches):
        branch['labels'] = labels
        if 'supersedes' in branch:
            branch['supersedes'] = map_labels(branch['supersedes'])
    branches = resolve_label_maps(cfg)[1:]
    if all(max(labels) == DROPPED for labels in branches):
        if DROPPED not in base:
            return unwrap_detector_config(cfg), detector
        cfg.update(branches=[], verifier=None)
    edited = MODELS.build(ConfigDict(copy.deepcopy(cfg)))
    edited.detector = detector
    for index, labels in enumerate(branches):
        if max(labels) != DROPPED:
            edited.branches[index] = model.branches[index]
    if edited.verifier is not None:
        edited.verifier.load_state_dict(model.verifier.state_dict())
    return cfg, edited


def build_relabelled_config(
    user_cfg: dict,
    model_cfg: dict,
    classes: Sequence[str],
    mapping: Sequence[int],
) -> dict:
    """Return ``user_cfg`` for the result of :func:`relabel_model`.

    Args:
        user_cfg: The config of the model before.
        model_cfg: The config of the model after.
        classes: The class names before.
        mapping: The new label of each of them, or -1.
    """
    cfg = select_step_values(copy.deepcopy(user_cfg), 0)
    cfg.pop('continual', None)
    cfg['model'] = model_cfg
    if is_composite(model_cfg):
        cfg['custom_hooks'] = remove_incompatible_hooks(cfg)
    for entry in cfg.get(HISTORY_KEY) or ():
        entry['labels'] = [
            DROPPED if x == DROPPED else mapping[x] for x in entry['labels']
        ]
    loaders = [x for key, x in cfg.items() if key.endswith('_dataloader')]
    for part in iterate_dicts(loaders) if DROPPED in mapping else ():
        if 'ann_file' in part:
            # The names in the label files, which a renaming does not change.
            names = (part.get('metainfo') or {}).get('classes') or classes
            kept = [x for x, new in zip(names, mapping) if new != DROPPED]
            part['metainfo'] = dict(classes=tuple(kept), palette=None)
    return finalize_config(cfg)
