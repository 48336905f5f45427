"""Schedule and freezing of ``add``'s methods that retrain the network."""

import copy
from dataclasses import replace

from ...checkpoints import Checkpoint
from ...config import MethodSpec
from ...config.composite import (
    BranchOptions,
    build_composite_config,
    get_class_tree,
)
from ...models import HeadAdapter
from ...utils.config_dicts import get_type_name
from ..branch_fitting import build_image_dataset, select_shared_parts
from .branch_plan import build_composite
from .data import AdditionData
from .export import find_test_pipeline
from .preflight import get_planning_device
from .schedule import ScheduleDefaults

_CONFUSED_SHARE = 0.75


def should_freeze_backbone(
    cfg: dict, previous: Checkpoint, data: AdditionData, method: MethodSpec
) -> bool:
    """Return whether ``method`` replays features that a branch would share.

    Replay protects only the neck and the head, so the backbone trains only if
    the new classes need it to.

    Args:
        cfg: The user's config, of a plain detector.
        previous: Its checkpoint.
        data: The labels.
        method: A method without a branch.
    """
    if (
        not method.has_replay
        or get_class_tree(cfg['model'])
        or not all(image.boxed for image in data.train)
    ):
        return False
    steps = [previous.classes, data.new_classes]
    classes = [*previous.classes, *data.new_classes]
    model_cfg = build_composite_config(
        copy.deepcopy(cfg['model']), steps, BranchOptions()
    )
    model = build_composite(model_cfg, previous, classes)
    dataset = build_image_dataset(data.train, classes, find_test_pipeline(cfg))
    return (
        select_shared_parts(model.to(get_planning_device()), dataset) != 'none'
    )


def remove_small_step_term(method: MethodSpec) -> MethodSpec:
    """Return ``method`` unrestrained, since ``add``'s rate is low already."""
    terms = {
        name: term
        for name, term in method.terms.items()
        if get_type_name(term) != 'SmallStepTerm'
    }
    return replace(method, terms=terms)


def protect_confused_classes(method: MethodSpec) -> MethodSpec:
    """Return ``method`` for new objects that the model takes for old ones.

    Elsewhere these settings cost the new classes more than they save.
    """
    terms = {
        name: {'confused_share': _CONFUSED_SHARE, **term}
        if get_type_name(term) == 'ReplayTerm'
        else term
        for name, term in method.terms.items()
    }
    terms.setdefault('freeze', dict(type='FreezeOldOutputsTerm'))
    return replace(method, terms=terms)


def choose_schedule(adapter: HeadAdapter, is_frozen: bool) -> ScheduleDefaults:
    """Return the schedule of ``adapter``'s model, by its backbone's state."""
    lr_mults = dict.fromkeys(adapter.get_high_lr_keys(), 10.0)
    if not is_frozen:
        return ScheduleDefaults(dict(lr_mults, backbone=0.1))
    # The features suit the new classes, so mostly their rows must learn.
    lr_mults |= dict.fromkeys(adapter.class_rows(), 50.0)
    return ScheduleDefaults(lr_mults, 1.5e-4, min_iters=180, min_batch_size=8)
