"""The training schedule and the optimiser of ``add``."""

import math
import os
from typing import NamedTuple, Protocol

import torch
from torch import nn

from ...utils.config_dicts import get_type_name, iterate_dicts

# The keys of the user's config that `build_schedule` replaces.
SCHEDULE_KEYS = (
    'train_cfg', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr',
    'train_dataloader.batch_size', 'default_hooks.checkpoint',
)  # fmt: skip
_MIN_EPOCHS = 6
# They belong to the long schedule, or need validation during training.
_DROPPED_HOOKS = (
    'EMAHook', 'EarlyStoppingHook', 'NumClassCheckHook', 'PipelineSwitchHook',
    'YOLOXModeSwitchHook',
)  # fmt: skip


class ScheduleDefaults(NamedTuple):
    """The defaults of a short schedule.

    Attributes:
        lr_mults: Factors on ``lr``, by substrings of parameter names.
        lr: AdamW's learning rate.
        min_iters: The minimum number of iterations.
        min_batch_size: The batch size for few images, if the config's is not
            smaller.
    """

    lr_mults: dict[str, float]
    lr: float = 3e-4
    min_iters: int = 300
    min_batch_size: int = 4


def prepare_short_run(cfg: dict) -> None:
    """Remove from ``cfg`` what needs its own schedule or its own labels."""
    cfg['custom_hooks'] = [
        hook
        for hook in cfg.get('custom_hooks') or ()
        if get_type_name(hook) not in _DROPPED_HOOKS
    ]
    for part in iterate_dicts(cfg['model'].get('data_preprocessor')):
        part.pop('pad_seg', None)  # no semantic labels are loaded


def scale_lr(model: nn.Module, lr_per_weight_rms: float) -> float:
    """Return ``lr_per_weight_rms`` times ``model``'s median weight RMS.

    Adam's steps do not scale with the weights, which differ tenfold by model.
    """
    weights = (x for x in model.parameters() if x.dim() > 1)
    rms = torch.stack([x.square().mean().sqrt() for x in weights]).median()
    return float(f'{lr_per_weight_rms * rms:.1e}')


class ScheduleOptions(Protocol):
    """The user's schedule, in which None selects the default."""

    epochs: int | None
    batch_size: int | None
    lr: float | None


def build_schedule(
    cfg: dict,
    options: ScheduleOptions,
    num_images: int,
    defaults: ScheduleDefaults,
) -> dict:
    """Return a short schedule, on AdamW since its rate suits any detector.

    Args:
        cfg: The user's config.
        options: The user's options, which override ``defaults``.
        num_images: The number of training images over all processes.
        defaults: The defaults of the method.
    """
    loader = cfg['train_dataloader']
    # The launcher's variables, since no process group exists yet.
    world_size = int(os.getenv('WORLD_SIZE', os.getenv('SLURM_NTASKS', 1)))
    images_per_rank = num_images / world_size
    # A small dataset needs small batches to yield enough iterations.
    batch_size = options.batch_size or min(
        loader.get('batch_size', 1),
        max(defaults.min_batch_size, int(images_per_rank / 100)),
    )
    iters_per_epoch = math.ceil(images_per_rank / batch_size)
    epochs = options.epochs or max(
        _MIN_EPOCHS, math.ceil(defaults.min_iters / iters_per_epoch)
    )
    checkpoint_hook = dict(
        type='CheckpointHook', interval=math.ceil(epochs / 6), max_keep_ckpts=1
    )
    num_workers = min(loader.get('num_workers', 0), os.cpu_count() or 1)
    sampler = loader.get('batch_sampler')
    # DETRs diverge without it.
    clip_grad = (cfg.get('optim_wrapper') or {}).get('clip_grad')
    return dict(
        train_dataloader=dict(
            loader,
            batch_size=batch_size,
            drop_last=False,
            num_workers=num_workers,
            sampler=dict(type='DefaultSampler', shuffle=True),
            batch_sampler=sampler and dict(type='AspectRatioBatchSampler'),
        ),
        train_cfg=dict(type='EpochBasedTrainLoop', max_epochs=epochs),
        optim_wrapper=dict(
            type='OptimWrapper',
            optimizer=dict(
                type='AdamW', lr=options.lr or defaults.lr, weight_decay=0.0
            ),
            paramwise_cfg=dict(
                custom_keys={
                    key: dict(lr_mult=x)
                    for key, x in defaults.lr_mults.items()
                },
                bypass_duplicate=True,
            ),
            **(dict(clip_grad=clip_grad) if clip_grad else {}),
        ),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=20),
            dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False),
        ],
        auto_scale_lr=None,
        default_hooks=dict(
            cfg.get('default_hooks') or {}, checkpoint=checkpoint_hook
        ),
        log_processor=dict(type='LogProcessor', window_size=50),
    )
