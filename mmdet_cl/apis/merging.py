"""``merge``: a composite, distilled into its original architecture."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process

from ..annotations import ImageRecord, preparation
from ..annotations.reader import PathLike
from ..checkpoints import read_checkpoint
from ..config import load_config
from ..config.composite import is_composite, unwrap_detector_config
from ..config.expansion import select_step_values
from ..engine.addition.export import build_exported_config
from ..engine.addition.history import copy_history
from ..engine.addition.inputs import check_out_dir
from ..engine.addition.outputs import (
    INPUTS_DIRECTORY,
    SUMMARY_FILE,
    write_model,
    write_summary,
)
from ..engine.inference import Detector, load_detector
from ..engine.merging.data import MergeData, read_merge_data
from ..engine.merging.labelling import label_data
from ..engine.merging.options import MergeOptions
from ..engine.merging.plan import (
    plan_merge,
    save_base_checkpoint,
    split_classes,
)
from ..engine.trained_model import resolve_model_config
from ..reporting.addition import format_plan
from ..utils.errors import InputError, check_seed
from ..utils.files import read_json
from ..utils.storage import lock_directory
from .fingerprints import Fingerprints, hash_value
from .steps import check_cfg_options, init_process_group, train_step


def merge(
    config: PathLike | Config,
    checkpoint: PathLike,
    unlabelled: PathLike,
    *,
    seed: int = 0,
    work_dir: PathLike | None = None,
    cfg_options: Mapping | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Distil a model with branches into one network that stock mmdet loads.

    The same call resumes an interrupted one.

    Args:
        config: The config that ``add`` or ``edit`` wrote.
        checkpoint: The weights beside it.
        unlabelled: A directory of images like those that the model will see.
        seed: The seed of training.
        work_dir: By default a directory in ``work_dirs``, named by the inputs.
        cfg_options: Changes to the config, as for ``--cfg-options``.
        **options: The other attributes of ``MergeOptions``.

    Returns:
        The content of ``summary.json``, with the new ``config`` and
        ``checkpoint``.
    """
    check_cfg_options(cfg_options, 'merge')
    given = {key: x for key, x in options.items() if x is not None}
    parsed = MergeOptions(
        os.fspath(checkpoint), os.fspath(unlabelled), **given
    )
    cfg = load_config(config, cfg_options)
    paths = [parsed.checkpoint, parsed.unlabelled, *parsed.data]
    name = hash_value(list(map(os.path.abspath, paths)))
    out_dir = Path(work_dir or f'work_dirs/merge-{name[:6]}').absolute()
    check_out_dir(out_dir, [cfg.filename, parsed.val, *paths])
    cfg.randomness = dict(cfg.get('randomness') or {}, seed=check_seed(seed))
    init_process_group(cfg)

    stored = read_checkpoint(checkpoint, parsed.old_classes)
    if not is_composite(model_cfg := resolve_model_config(cfg, stored)):
        raise InputError(
            f'{checkpoint} has no branches, so there is nothing to merge.'
        )
    teacher = load_detector(cfg, checkpoint, old_classes=parsed.old_classes)
    classes = list(teacher.classes)
    scenario, learned = split_classes(teacher.model, classes)
    plain = select_step_values(cfg.to_dict(), 1)
    plain['model'] = unwrap_detector_config(model_cfg)
    data = read_merge_data(parsed, plain, classes, learned)

    inputs_dir, fingerprints = out_dir / INPUTS_DIRECTORY, Fingerprints()

    def get_cache_file(images: Sequence[ImageRecord]) -> Path:
        inputs = stored.sha256, model_cfg, fingerprints.hash_images(images)
        return inputs_dir / f'detections-{hash_value(inputs)}.json'

    header = dict(
        score_thr=parsed.score_thr,
        old_classes=classes,
        new_classes=[],
        improved_classes=learned,
        method='merge',
        epochs=0,
        labelled_images=len(data.train),
        unlabelled_images=len(data.unlabelled),
        model_labelled_test_images=len(data.held_out) if learned else 0,
        held_back=parsed.val is None,
    )
    with lock_directory(out_dir):
        path = save_base_checkpoint(
            teacher.model, plain['model'], scenario.steps[0], inputs_dir
        )
        if learned:
            data, errors = label_data(teacher, data, get_cache_file)
            spec, step_cfg = plan_merge(
                plain, teacher.model, scenario, path, data, errors, parsed
            )
            loader = step_cfg['train_dataloader']
            header.update(
                epochs=step_cfg['train_cfg']['max_epochs'],
                batch_size=loader['batch_size'],
                train_images=loader['sampler']['epoch_size'],
            )
            if is_main_process():
                print(format_plan(header), file=sys.stderr)
            key = fingerprints.hash_images(data.train + data.unlabelled)
            key = fingerprints.hash_training(spec, step_cfg, key)
            path = out_dir / f'train-{key}' / 'model.pth'
            train_step(spec, step_cfg, path, 'merge:')
        if is_main_process():
            copy_history(plain, stored.path, out_dir)
            _write_outputs(out_dir, plain, path, teacher, data, header)
        barrier()
        return read_json(out_dir / SUMMARY_FILE)


def _write_outputs(
    out_dir: Path,
    cfg: dict,
    checkpoint: Path,
    teacher: Detector,
    data: MergeData,
    header: Mapping,
) -> None:
    """Write the student in ``checkpoint``, and compare it with ``teacher``."""
    classes, val = teacher.classes, data.val + data.held_out
    val_file = preparation.write_coco(
        out_dir / INPUTS_DIRECTORY, 'val', val, classes
    )
    cfg = {key: x for key, x in cfg.items() if key != 'continual'}
    exported = Config(build_exported_config(cfg, classes, val_file))
    student = load_detector(exported, checkpoint).model
    write_model(out_dir, student, classes, exported.pretty_text)
    write_summary(
        out_dir,
        header,
        (teacher.model, student),
        val,
        pipeline=teacher.pipeline,
    )
