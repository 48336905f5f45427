"""``edit``: removing and renaming the classes of a trained model."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import init_default_scope

from ..annotations.reader import PathLike
from ..checkpoints import read_checkpoint
from ..config import load_config
from ..engine.addition.history import copy_history
from ..engine.addition.inputs import check_out_dir
from ..engine.addition.outputs import CHECKPOINT_FILE, CONFIG_FILE, write_model
from ..engine.relabelling import build_relabelled_config, relabel_model
from ..engine.trained_model import build_trained_model
from ..structures.label_maps import DROPPED
from ..structures.scenario import normalize_name
from ..utils.errors import InputError, format_names, suggest_name
from ..utils.storage import lock_directory
from .fingerprints import hash_value


def _check_names(names: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return ``names`` normalised, if all of them are among ``classes``."""
    names = [names] if isinstance(names, str) else names
    names = list(map(normalize_name, names))
    if unknown := [name for name in names if name not in classes]:
        raise InputError(
            f'The model has no class {format_names(unknown)}. '
            f'{suggest_name(unknown[0], classes)}'
        )
    return names


def _edit_names(
    classes: Sequence[str],
    remove: Sequence[str] | None,
    keep: Sequence[str] | None,
    rename: Mapping[str, str],
) -> dict[str, str]:
    """Return the new name of each class that remains, in label order."""
    if not (remove or keep or rename):
        raise InputError('Give --remove, --keep or --rename.')
    if remove and keep:
        raise InputError('Give --remove or --keep, but not both.')
    kept = set(_check_names(keep or classes, classes))
    kept -= set(_check_names(remove or (), classes))
    if not kept:
        raise InputError('No class would remain.')
    rename = dict(
        zip(
            _check_names(list(rename), classes),
            map(normalize_name, rename.values()),
        )
    )
    if removed := [name for name in rename if name not in kept]:
        raise InputError(
            f'{format_names(removed)} is both renamed and removed.'
        )
    names = {name: rename.get(name, name) for name in classes if name in kept}
    if '' in names.values():
        raise InputError('A class name must not be empty.')
    if repeated := [x for x, n in Counter(names.values()).items() if n > 1]:
        raise InputError(
            f'Two classes would be named {format_names(repeated)}.'
        )
    return names


def edit(
    config: PathLike | Config,
    checkpoint: PathLike,
    *,
    remove: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    old_classes: Sequence[str] | None = None,
    work_dir: PathLike | None = None,
    cfg_options: Mapping | None = None,
) -> dict[str, Any]:
    """Write a model with fewer or renamed classes, and the others unchanged.

    Args:
        config: The config that the model was trained with.
        checkpoint: The model's weights.
        remove: The classes to remove.
        keep: The classes to keep, instead.
        rename: A mapping from class names to their replacements.
        old_classes: The names of the model's outputs, in order, if the
            checkpoint has none or wrong ones.
        work_dir: By default a directory in ``work_dirs``, named by the inputs.
        cfg_options: Changes to the config, as for ``--cfg-options``.

    Returns:
        The new ``config``, ``checkpoint`` and ``classes``.
    """
    cfg = load_config(config, cfg_options)
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    stored = read_checkpoint(checkpoint, old_classes)
    names = _edit_names(stored.classes, remove, keep, rename or {})
    key = hash_value([os.path.abspath(checkpoint), list(names.items())])
    out_dir = Path(work_dir or f'work_dirs/edit-{key[:6]}').absolute()
    check_out_dir(out_dir, [cfg.filename, stored.path])

    labels = {name: label for label, name in enumerate(names)}
    mapping = [labels.get(name, DROPPED) for name in stored.classes]
    model_cfg, model = relabel_model(
        *build_trained_model(cfg, stored, names_given=bool(old_classes)),
        mapping,
    )
    classes = list(names.values())
    edited = build_relabelled_config(
        cfg.to_dict(), model_cfg, stored.classes, mapping
    )
    with lock_directory(out_dir):
        copy_history(edited, stored.path, out_dir)
        write_model(out_dir, model, classes, Config(edited).pretty_text)
    return dict(
        config=str(out_dir / CONFIG_FILE),
        checkpoint=str(out_dir / CHECKPOINT_FILE),
        classes=classes,
    )
