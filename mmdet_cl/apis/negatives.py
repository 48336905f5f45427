"""``add`` without labels: negatives for a verifier, with no training."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process

from ..annotations.duplicates import remove_training_copies
from ..config.composite import get_added_labels
from ..engine.addition.data import (
    check_negatives,
    read_image_directory,
    read_test_images,
)
from ..engine.addition.export import finalize_config, find_test_pipeline
from ..engine.addition.history import copy_history, read_history
from ..engine.addition.inputs import check_out_dir
from ..engine.addition.options import AddClassesOptions
from ..engine.addition.outputs import SUMMARY_FILE, write_model, write_summary
from ..engine.branch_fitting import build_image_dataset, mine_negatives
from ..engine.inference import load_detector
from ..utils.errors import InputError, format_names
from ..utils.files import read_json
from ..utils.storage import lock_directory

_ACCEPTED_OPTIONS = {
    'checkpoint', 'negatives', 'val', 'val_images', 'old_classes', 'score_thr',
}  # fmt: skip
_MAX_TESTED_NEGATIVES = 50


def check_unused_options(names: Sequence[str]) -> None:
    """Reject those of the given option ``names`` that only training uses."""
    accepted = _ACCEPTED_OPTIONS | ({'rename'} if 'val' in names else set())
    if unused := [name for name in names if name not in accepted]:
        raise InputError(
            f'Without DATA nothing is trained, so {format_names(unused)} '
            'would have no effect.'
        )


def add_negatives(
    cfg: Config, options: AddClassesOptions, out_dir: Path
) -> dict[str, Any]:
    """Store a model's false positives in its verifier, and write the result.

    Args:
        cfg: The config of a composite.
        options: The options of ``add``, with ``negatives`` and no ``data``.
        out_dir: The output directory.

    Returns:
        The content of ``summary.json``.
    """
    directory = options.negatives or ''
    check_out_dir(out_dir, [cfg.filename, options.checkpoint, directory])
    if not cfg.get('model', {}).get('verifier'):
        raise InputError(
            f'{options.checkpoint} has no verifier to store negatives in. '
            'Give --negatives together with DATA to the `add` that trains '
            'the class.'
        )
    negatives = read_image_directory(directory)
    model, names, _, pipeline = load_detector(
        cfg, options.checkpoint, old_classes=options.old_classes
    )
    classes = list(names)
    added = [classes[label] for label in get_added_labels(cfg.model)]
    earlier = read_history(cfg, options.checkpoint, classes, added)
    val = read_test_images(options, classes) if options.val else earlier.val
    check_negatives(negatives, earlier.train + val, added, directory)
    val = remove_training_copies(negatives, val, options.val or 'the model')

    previous = copy.copy(model)
    previous._modules = dict(
        model._modules, verifier=copy.copy(model.verifier)
    )
    previous.verifier._buffers = dict(model.verifier._buffers)
    dataset = build_image_dataset([], classes, find_test_pipeline(cfg))
    with lock_directory(out_dir):
        mine_negatives(
            model, dataset, dict(negatives=negatives), model.label_maps[0]
        )
        if is_main_process():
            exported = finalize_config(cfg.to_dict())
            copy_history(exported, options.checkpoint, out_dir)
            write_model(out_dir, model, classes, Config(exported).pretty_text)
        header = dict(
            score_thr=options.score_thr,
            old_classes=classes,
            new_classes=[],
            improved_classes=added,
            method='branch',
            epochs=0,
            train_images=len(negatives),
            held_back=options.val is None,
            stored_negatives=len(model.verifier.labels)
            - len(previous.verifier.labels),
            tested_on_negatives=not val,
        )
        val = val or negatives[:_MAX_TESTED_NEGATIVES]
        write_summary(out_dir, header, (previous, model), val, None, pipeline)
        barrier()
        return read_json(out_dir / SUMMARY_FILE)
