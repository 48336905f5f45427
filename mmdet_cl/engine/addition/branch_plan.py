"""Sharing, schedule and augmentation of ``add``'s method ``branch``."""

import math
from collections.abc import Sequence

from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm

from ...annotations import ImageRecord
from ...checkpoints.files import Checkpoint
from ...config.composite import (
    BranchOptions,
    append_branch,
    build_composite_config,
)
from ...models import FrozenBranchDetector
from ...structures.label_maps import resolve_label_maps
from ...utils.config_dicts import get_type_name, iterate_dicts
from ...utils.errors import InputError, format_names, wrap_config_errors
from ..branch_fitting import (
    build_image_dataset,
    load_encoder,
    select_shared_parts,
)
from .data import AdditionData
from .export import find_test_pipeline
from .schedule import ScheduleDefaults, scale_lr

_LR_PER_WEIGHT_RMS = 0.01
_CLASS_LR_MULT, _BACKBONE_LR_MULT = 5.0, 0.25
_MIN_ITERS = 180  # for one class on a shared backbone
_RESIZE_TYPES = {'Resize', 'Pad'}
_LOAD_TYPES = {'LoadImageFromFile', 'LoadAnnotations', 'PackDetInputs'}


def build_addition_config(
    model_cfg: dict,
    old_classes: Sequence[str],
    data: AdditionData,
    options: BranchOptions,
) -> dict:
    """Return ``model_cfg`` with a branch for the classes that ``data`` trains.

    Args:
        model_cfg: A plain detector or a composite.
        old_classes: The names of its labels.
        data: The new and the improved classes.
        options: The method's branch options.
    """
    model_cfg = build_composite_config(model_cfg, [old_classes], options)
    improved = list(map(old_classes.index, data.improved_classes))
    count = len(improved) + len(data.new_classes)
    if not improved:
        return append_branch(model_cfg, options, num_classes=count)
    base, *label_maps = resolve_label_maps(model_cfg)
    # An improved class replaces other classes' labels only if it did before.
    keeps_labels = set(base).union(
        *(
            labels
            for labels, branch in zip(label_maps, model_cfg['branches'])
            if branch.get('keep_old_labels')
        )
    )
    if keeps_labels.intersection(improved) and not (
        options.keep_old_labels or options.verifier is None
    ):
        others = [old_classes[x] for x in improved if x not in keeps_labels]
        if names := others + data.new_classes:
            raise InputError(
                f'Objects of {format_names(names)} lose their old labels, '
                'but those of the other classes keep them, so one branch '
                'cannot learn both. Run `add` for each group with --classes, '
                'or give --keep-old-labels.'
            )
        options = options._replace(keep_old_labels=True)
    start = len(old_classes)
    return append_branch(
        model_cfg,
        options,
        num_classes=count,
        labels=[*improved, *range(start, start + len(data.new_classes))],
        supersedes=[
            label
            for label in map(old_classes.index, data.rehearsed_classes)
            if any(label in labels for labels in label_maps)
        ],
    )


def build_composite(
    model_cfg: dict, previous: Checkpoint, classes: Sequence[str]
) -> FrozenBranchDetector:
    """Build ``model_cfg``, of ``classes``, with the ``previous`` weights."""
    with wrap_config_errors():
        model = revert_sync_batchnorm(MODELS.build(ConfigDict(model_cfg)))
    model.load_previous_weights(previous, classes)
    return model


def plan_branch(
    model: FrozenBranchDetector,
    cfg: dict,
    images: Sequence[ImageRecord],
    classes: Sequence[str],
    options: BranchOptions,
) -> tuple[BranchOptions, ScheduleDefaults]:
    """Check the verifier's encoder, and choose the sharing and the schedule.

    Args:
        model: The result of :func:`build_composite`.
        cfg: The user's config.
        images: The training images.
        classes: The old and the new classes.
        options: The method's branch options.
    """
    if options.verifier:
        load_encoder(model, options.verifier['checkpoint'])
    if options.shared == 'auto':
        dataset = build_image_dataset(images, classes, find_test_pipeline(cfg))
        options = options._replace(shared=select_shared_parts(model, dataset))
    return options, _choose_defaults(model, options.shared)


def _choose_defaults(
    model: FrozenBranchDetector, shared: str
) -> ScheduleDefaults:
    branch = model.branches[-1]
    lr_mults = dict.fromkeys(branch.find_class_keys(), _CLASS_LR_MULT)
    min_iters = _MIN_ITERS * (2 if shared == 'none' else 1)
    return ScheduleDefaults(
        dict(lr_mults, backbone=_BACKBONE_LR_MULT),
        lr=scale_lr(model.detector, _LR_PER_WEIGHT_RMS),
        min_iters=round(min_iters * math.sqrt(branch.num_classes)),
        min_batch_size=8,
    )


def use_branch_augmentation(cfg: dict) -> None:
    """Set ``cfg`` to train at the test size, with scale and colour jitter.

    A recipe for a long schedule, with Mosaic at a larger size, costs several
    times as much for each image. The training pipeline is kept if the test
    pipeline does more than resize and pad, since boxes might be misaligned.
    """
    pipeline = find_test_pipeline(cfg)
    types = list(map(get_type_name, pipeline))
    if 'Resize' not in types or set(types) - _RESIZE_TYPES - _LOAD_TYPES:
        return
    loader = cfg['train_dataloader']
    flips = [
        x for x in iterate_dicts(loader) if get_type_name(x) == 'RandomFlip'
    ]
    with_mask = any(x.get('with_mask') for x in iterate_dicts(loader))
    loader['dataset'] = dict(
        pipeline=[
            *(x for x in pipeline if get_type_name(x) == 'LoadImageFromFile'),
            dict(type='LoadAnnotations', with_bbox=True, with_mask=with_mask),
            *(x for x in pipeline if get_type_name(x) == 'Resize'),
            dict(type='RandomScaleShift'),
            *flips[:1],
            dict(type='RandomColorMatrix', strength=0.3),
            *(x for x in pipeline if get_type_name(x) == 'Pad'),
            dict(type='PackDetInputs'),
        ]
    )
    if preprocessor := cfg['model'].get('data_preprocessor'):
        preprocessor.pop('batch_augments', None)
        if with_mask:  # one of those may have padded the masks
            preprocessor['pad_mask'] = True
