"""``merge`` as a step from the frozen detector to all of the classes."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import barrier, is_main_process

from ...annotations import preparation
from ...checkpoints import write_checkpoint
from ...config import StepSpec, build_step_config, resolve_method
from ...models.adapters import HeadAdapter, build_adapter
from ...models.teacher import build_adapted_model
from ...structures.label_maps import DROPPED
from ...structures.scenario import Scenario
from ...utils.errors import InputError
from ...utils.storage import compute_short_hash, write_bytes_atomically
from ..addition.branch_plan import use_branch_augmentation
from ..addition.export import build_loader_config
from ..addition.schedule import (
    ScheduleDefaults,
    build_schedule,
    prepare_short_run,
)
from .data import MergeData
from .options import MergeOptions

_LABELLED_SHARE = 0.33
_MIN_EPOCH_SIZE, _MAX_EPOCH_SIZE = 256, 2048
_MIN_ITERS = 1400  # for one class on a frozen backbone
_LR = 2.3e-4
_CLASS_LR_MULT, _BACKBONE_LR_MULT = 10.0, 0.1
_WHITENING_GAIN = 20
_DISTILLATION_WEIGHT, _REJECTION_WEIGHT, _FEATURE_WEIGHT = 1.5, 8, 30


def split_classes(
    composite: Any, classes: Sequence[str]
) -> tuple[Scenario, list[str]]:
    """Group ``composite``'s ``classes`` by the detectors that give them.

    Returns:
        A scenario of the frozen detector's classes, then the others. And the
        classes that a branch gives, which may be the frozen detector's too.
    """
    base, *branches = composite.label_maps
    num_old = sum(label != DROPPED for label in base)
    if not num_old:
        raise InputError(
            'The model has none of its original classes, so there is nothing '
            'to merge into. Train a detector on the others directly.'
        )
    steps = [num_old, len(classes) - num_old]
    labels = sorted(set().union(*branches) - {DROPPED})
    return Scenario(steps, classes, 'all'), [classes[x] for x in labels]


def save_base_checkpoint(
    composite: Any, model_cfg: dict, classes: Sequence[str], directory: Path
) -> Path:
    """Write the frozen detector without the rows of its removed classes.

    Args:
        composite: A ``FrozenBranchDetector``.
        model_cfg: The config of its frozen detector.
        classes: The names of the outputs that it has not dropped.
        directory: The directory of the file.
    """
    weights = {
        k: x.cpu().contiguous()
        for k, x in composite.detector.state_dict().items()
    }
    kept = [i for i, x in enumerate(composite.label_maps[0]) if x != DROPPED]
    if len(kept) < len(composite.label_maps[0]):
        adapter = build_adapter(composite.detector, model_cfg)
        for key, rows in adapter.class_rows().items():
            weights[key] = rows.select_classes(weights[key], kept)
    path = directory / 'base.pth'
    if is_main_process():
        write_checkpoint(path, weights, classes)
    barrier()
    return path


def _build_method(composite: Any, adapter: HeadAdapter) -> dict:
    """Return the terms that suit ``adapter``'s head, and ``composite``."""
    terms: dict = dict(det=dict(type='GTPrimeTerm'))
    if not adapter.has_logits:
        return dict(name='merge', terms=terms)
    base, *branches = composite.label_maps
    improves_old = bool(set().union(*branches) & set(base) - {DROPPED})
    keeps_labels = composite.verifier is not None and any(
        getattr(x, 'keep_old_labels', False) for x in composite.branches
    )
    terms['distill'] = dict(
        type='SoftDistillationTerm',
        correct=False if keeps_labels else 'always',
        weight=_DISTILLATION_WEIGHT,
    )
    if not improves_old:
        terms['det'] = dict(type='DetectionTerm', new_only=True)
    if adapter.has_maps and not adapter.softmax:
        # Other heads' own losses have negatives already.
        weight = _REJECTION_WEIGHT if adapter.classifies_objects_only else 1
        terms['reject'] = dict(type='RejectionTerm', weight=weight)
        terms['features'] = dict(
            type='BackgroundFeatureTerm', weight=_FEATURE_WEIGHT
        )
        terms['whiten'] = dict(type='WhiteningTerm', gain=_WHITENING_GAIN)
        if not improves_old:
            terms['rows'] = dict(type='RestoreOldRowsTerm')
    return dict(name='merge', terms=terms)


def _is_backbone_shared(composite: Any) -> bool:
    return all(getattr(x, 'shared', '') != 'none' for x in composite.branches)


def _choose_defaults(
    composite: Any, adapter: HeadAdapter, num_classes: int
) -> ScheduleDefaults:
    is_shared = _is_backbone_shared(composite)
    lr_mults = dict.fromkeys(adapter.class_rows(), _CLASS_LR_MULT)
    return ScheduleDefaults(
        dict(lr_mults, backbone=_BACKBONE_LR_MULT),
        lr=_LR,
        min_iters=round(
            _MIN_ITERS * num_classes**0.25 * (1 if is_shared else 2)
        ),
        min_batch_size=8,
    )


def plan_merge(
    user_cfg: Mapping,
    composite: Any,
    scenario: Scenario,
    base: Path,
    data: MergeData,
    disagreement: Sequence[float],
    options: MergeOptions,
) -> tuple[StepSpec, dict]:
    """Write the student's inputs, and return its step and its config.

    Args:
        user_cfg: The user's config, with the frozen detector as ``model``.
        composite: The ``FrozenBranchDetector``.
        scenario: The frozen detector's classes, then the added ones.
        base: The result of :func:`save_base_checkpoint`. The other inputs are
            written beside it.
        data: The images, of which ``composite`` has labelled ``unlabelled``.
        disagreement: The initial disagreement on each of those.
        options: The options of ``merge``.
    """
    cfg = copy.deepcopy(dict(user_cfg))
    continual = cfg.pop('continual', None) or {}
    classes, num_labelled = scenario.classes, len(data.train)
    directory, images = base.parent, data.train + data.unlabelled
    adapter = build_adapted_model(cfg['model'], classes)
    spec = StepSpec.from_config(
        dict(
            {
                x: continual[x]
                for x in continual.keys() & {'precision', 'fast_path'}
            },
            scenario=scenario,
            step=1,
            method=resolve_method(_build_method(composite, adapter)),
            previous=base,
        )
    )
    train_file = preparation.write_coco(directory, 'merge', images, classes)
    prior = json.dumps([0] * num_labelled + list(disagreement)).encode()
    prior_file = directory / f'disagreement-{compute_short_hash(prior)}.json'
    write_bytes_atomically(prior_file, prior)

    prepare_short_run(cfg)
    use_branch_augmentation(cfg)
    epoch_size = round(num_labelled / _LABELLED_SHARE)
    epoch_size = min(max(epoch_size, _MIN_EPOCH_SIZE), _MAX_EPOCH_SIZE)
    defaults = _choose_defaults(
        composite, adapter, max(len(scenario.steps[1]), 1)
    )
    schedule = build_schedule(cfg, options, epoch_size, defaults)
    loader = build_loader_config(
        schedule['train_dataloader'], train_file, classes
    )
    sampler = dict(
        type='DisagreementSampler',
        num_labelled=num_labelled,
        epoch_size=epoch_size,
        labelled_share=_LABELLED_SHARE,
    )
    hooks = [
        *cfg['custom_hooks'],
        dict(type='FreezeBatchNormHook'),
        dict(
            type='MiningHook',
            ann_file=str(train_file),
            prior_file=str(prior_file),
        ),
    ]
    cfg.update(
        schedule,
        custom_hooks=hooks,
        load_from=None,
        train_dataloader=dict(loader, sampler=sampler, batch_sampler=None),
        **{
            f'{x}_{y}': None
            for x in ('val', 'test')
            for y in ('dataloader', 'cfg', 'evaluator')
        },
    )
    step_cfg = build_step_config(cfg, spec)
    step_cfg['model']['freeze_backbone'] = _is_backbone_shared(composite)
    return spec, step_cfg
