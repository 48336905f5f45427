"""``add``: new classes for a trained model."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from ..annotations.reader import PathLike
from ..config import load_config
from ..engine import plan_addition
from ..engine.addition.data import read_image_directory
from ..engine.addition.inputs import check_out_dir
from ..engine.addition.options import AddClassesOptions
from ..engine.addition.outputs import INPUTS_DIRECTORY, SUMMARY_FILE
from ..reporting.addition import format_plan
from ..utils.errors import InputError, check_seed
from ..utils.files import read_json
from ..utils.storage import lock_directory
from .fingerprints import Fingerprints, hash_value
from .merging import merge
from .negatives import add_negatives, check_unused_options
from .steps import check_cfg_options, init_process_group, train_step


def add(
    config: PathLike | Config,
    checkpoint: PathLike,
    data: PathLike | None = None,
    val: PathLike | None = None,
    *,
    method: str | None = None,
    seed: int = 0,
    work_dir: PathLike | None = None,
    cfg_options: Mapping | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Teach a trained detector the classes in ``data``, or ``negatives``.

    The same call resumes an interrupted one.

    Args:
        config: The config that the model was trained with.
        checkpoint: The model's weights.
        data: The labels to train on, in any supported format. Without them,
            the option ``negatives`` corrects the verifier.
        val: The labels to test on. By default, a fifth of ``data``.
        method: ``'branch'`` by default. ``'merge'`` follows it with
            :func:`merge` on the option ``unlabelled``.
        seed: The seed of training.
        work_dir: By default a directory in ``work_dirs``, named by the inputs.
        cfg_options: Changes to the config, as for ``--cfg-options``.
        **options: The other attributes of ``AddClassesOptions``.

    Returns:
        The content of ``summary.json``, with the new ``config`` and
        ``checkpoint``.
    """
    check_cfg_options(cfg_options, 'add')
    if method == 'merge':
        return _add_and_merge(
            config, checkpoint, data, val, seed, work_dir, cfg_options, options
        )
    cfg = load_config(config, cfg_options)
    options.update(checkpoint=checkpoint, data=data, val=val)
    given = {key: x for key, x in options.items() if x is not None}
    if data is None:
        if not options.get('negatives'):
            raise InputError('Give DATA, or --negatives.')
        check_unused_options(
            [*given, *['method'] * bool(method), *['seed'] * bool(seed)]
        )
    parsed = (
        AddClassesOptions(**given)
        if data is None
        else AddClassesOptions.from_config(options)
    )
    paths = parsed.get_paths()
    out_dir = _get_out_dir(work_dir, paths.values())
    if data is None:
        init_process_group(cfg)
        return add_negatives(cfg, parsed, out_dir)
    # Of a scenario that the config was trained in, only these still apply.
    scenario = cfg.get('continual') or {}
    cfg.continual = dict(
        {x: scenario[x] for x in ('precision', 'fast_path') if x in scenario},
        add=dict(options, **paths, out_dir=str(out_dir)),
        **(dict(method=method) if method else {}),
    )
    cfg.update(
        work_dir=str(out_dir),
        resume=False,
        load_from=None,
        randomness=dict(cfg.get('randomness') or {}, seed=check_seed(seed)),
    )
    init_process_group(cfg)
    plan = plan_addition(cfg)
    fingerprints = Fingerprints()
    images = fingerprints.hash_images(plan.train_images)
    key = fingerprints.hash_training(plan.spec, plan.training_config, images)
    if is_main_process():
        print(format_plan(plan.report_hook['header']), file=sys.stderr)
    with lock_directory(out_dir):
        path = out_dir / f'train-{key}' / 'model.pth'
        train_step(plan.spec, plan.build_config(), path, 'add:')
        return read_json(out_dir / SUMMARY_FILE)


def _add_and_merge(
    config: PathLike | Config,
    checkpoint: PathLike,
    data: PathLike | None,
    val: PathLike | None,
    seed: int,
    work_dir: PathLike | None,
    cfg_options: Mapping | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Add a branch in a subdirectory of ``work_dir``, and merge it."""
    if not (unlabelled := options.pop('unlabelled', None)):
        raise InputError(
            'The method merge needs --unlabelled: images of what the model '
            'already detects.'
        )
    read_image_directory(os.path.expanduser(unlabelled), 2)  # fail early
    paths = [os.fspath(x) for x in (checkpoint, data, val, unlabelled) if x]
    out_dir = _get_out_dir(work_dir, paths)
    check_out_dir(out_dir, [*paths, load_config(config).filename])
    added = add(
        config,
        checkpoint,
        data,
        val,
        seed=seed,
        work_dir=out_dir / INPUTS_DIRECTORY / 'branch',
        cfg_options=cfg_options,
        **options,
    )
    return merge(
        added['config'],
        added['checkpoint'],
        unlabelled,
        # As `add` wrote it, with renamed classes and located images.
        val=val and load_config(added['config']).test_evaluator.ann_file,
        seed=seed,
        work_dir=out_dir,
        **{
            key: options.get(key)
            for key in ('epochs', 'batch_size', 'score_thr')
        },
    )


def _get_out_dir(work_dir: PathLike | None, paths: Iterable[str]) -> Path:
    name = hash_value(list(map(os.path.abspath, paths)))
    return Path(work_dir or f'work_dirs/add-{name[:6]}').absolute()
