"""Validation of ``add``'s output directory and checkpoint."""

import copy
from collections.abc import Iterable
from pathlib import Path

from ...checkpoints.files import Checkpoint, write_checkpoint
from ...config.composite import is_composite
from ...models import HeadAdapter, expand_class_weights, get_adapter_class
from ...models.adapters import has_adapter
from ...models.detector_config import remove_pretrained_init
from ...models.detectors.frozen_branch import has_composite_keys
from ...models.roi_heads import ACTIVE_KEY
from ...models.teacher import build_adapted_model
from ...models.weight_expansion import truncate_unused_rows
from ...structures.label_maps import count_labels
from ...utils.config_dicts import iterate_dicts
from ...utils.errors import (
    InputError,
    format_names,
    warn_input,
    wrap_config_errors,
)
from .options import AddClassesOptions
from .outputs import CONFIG_FILE, INPUTS_DIRECTORY, REPORT_FILE, SUMMARY_FILE
from .plain_detector import check_detector


def _check_composite(model_cfg: dict, checkpoint: Checkpoint) -> None:
    """Reject a composite's ``checkpoint`` with another model's config."""
    advice = 'Give the config.py that was written beside it.'
    if not is_composite(model_cfg):
        if has_composite_keys(checkpoint.weights):
            raise InputError(
                f'{checkpoint.path} has branches, but the config has none. '
                + advice
            )
    elif (count := count_labels(model_cfg)) != len(checkpoint.classes):
        raise InputError(
            f'{checkpoint.path} names {len(checkpoint.classes)} classes, but '
            f'the config has {count}. {advice}'
        )


def check_model(
    model_cfg: dict, previous: Checkpoint, options: AddClassesOptions
) -> tuple[HeadAdapter | None, dict]:
    """Check that the model is supported, and that the weights belong to it.

    Args:
        model_cfg: Its config, which gets the checkpoint's reserved nodes.
        previous: Its checkpoint.
        options: The options of ``add``.

    Returns:
        As :func:`load_previous_model`, or None and no tensors if the model is
        left for the method to load.
    """
    check_detector(model_cfg)
    _check_composite(model_cfg, previous)
    if is_composite(model_cfg):
        return None, {}
    # Finding a generic head's class rows builds the model twice more.
    heads = [x for key, x in model_cfg.items() if key.endswith('_head')]
    counts = (
        x.get('num_classes', x.get('num_things_classes'))
        for x in iterate_dicts(heads)
    )
    if not has_adapter(model_cfg) and len(previous.classes) in counts:
        return None, {}
    return load_previous_model(model_cfg, previous, options)


def load_previous_model(
    model_cfg: dict, previous: Checkpoint, options: AddClassesOptions
) -> tuple[HeadAdapter, dict]:
    """Load a plain detector, given the arguments of :func:`check_model`.

    Returns:
        Its adapter, and each tensor that has more rows than classes,
        truncated.
    """
    classes, weights = previous.classes, previous.weights
    for key in weights:
        if key.endswith(ACTIVE_KEY):
            bias = weights[key.replace(ACTIVE_KEY, 'fc_cls.bias')]
            get_adapter_class(model_cfg).set_capacity(model_cfg, len(bias) - 1)
    model_cfg = copy.deepcopy(model_cfg)
    remove_pretrained_init(model_cfg)
    with wrap_config_errors():
        adapter = build_adapted_model(model_cfg, classes)
    # Only names stored in the checkpoint are known to match the first rows.
    truncated = (
        {} if options.old_classes else truncate_unused_rows(adapter, weights)
    )
    expand_class_weights(
        adapter, classes, weights | truncated, classes, previous.path
    )
    return adapter, truncated


def check_out_dir(out_dir: Path, paths: Iterable[str | None]) -> None:
    """Reject an ``out_dir`` that holds a model or any input in ``paths``."""
    for path in filter(None, paths):
        resolved = Path(path).expanduser().resolve()
        if out_dir.resolve() == (
            resolved if resolved.is_dir() else resolved.parent
        ):
            raise InputError(
                f'The work directory holds an input, {path}. Choose another '
                'with --work-dir.'
            )
    patterns = CONFIG_FILE, SUMMARY_FILE, REPORT_FILE, '*.pth'
    names = sorted(path.name for x in patterns for path in out_dir.glob(x))
    if names and not (out_dir / INPUTS_DIRECTORY).is_dir():
        raise InputError(
            f'{out_dir} already holds {format_names(names, 3)}, which could '
            'be replaced. Choose another directory with --work-dir.'
        )


def save_reduced_checkpoint(
    previous: Checkpoint, directory: Path, is_truncated: bool
) -> Checkpoint:
    """Write ``previous`` to ``directory``, and return it with that path."""
    if is_truncated:
        warn_input(
            f'{previous.path} has more outputs than its '
            f'{len(previous.classes)} classes. The others were never trained '
            'as objects, and are dropped.'
        )
    path = directory / f'previous-{previous.sha256[:12]}.pth'
    write_checkpoint(path, previous.weights, previous.classes)
    return previous._replace(path=str(path))
