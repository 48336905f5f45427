"""``run``: every step of a scenario, for several methods and seeds."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process

from ..checkpoints.pretrained import find_weights
from ..config import (
    MethodSpec,
    StepSpec,
    build_step_config,
    load_config,
    resolve_method,
)
from ..config.composite import VERIFIER_OPTION
from ..config.step_spec import DEFAULT_METHOD
from ..engine import SnapshotHook
from ..models.terms import build_terms
from ..structures.results import (
    derive_unchanged_result,
    read_results,
    write_results,
)
from ..structures.scenario import Scenario
from ..utils.config_dicts import get_type_name, iterate_dicts
from ..utils.errors import InputError, check_seed
from ..utils.storage import lock_directory
from .fingerprints import Fingerprints, hash_value, normalize_config
from .steps import evaluate_step, init_process_group, train_step

Step = tuple[StepSpec, dict]  # with the config that it generates


def run(
    config: str | Path | Config,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    work_dir: str | Path | None = None,
    cfg_options: Mapping | None = None,
) -> list[dict[str, Any]]:
    """Train and test every step, skipping those that are done.

    Each step's directory is named by the hash of its config, data and teacher,
    so equal steps are shared and a changed one overwrites nothing.

    Args:
        config: A config with ``continual``. If that sets ``step`` and
            ``previous``, the run starts there.
        methods: Names, or paths of method configs. The config's by default.
        seeds: The config's by default.
        work_dir: By default the config's, or ``work_dirs/<config's name>``.
        cfg_options: Changes to the config, as for ``--cfg-options``.

    Returns:
        The requested runs, as in ``results.json``.
    """
    cfg = load_config(config, cfg_options)
    if 'continual' not in cfg:
        raise InputError(f'{cfg.filename} has no `continual` dict.')
    init_process_group(cfg)
    default = cfg.continual.get('method', DEFAULT_METHOD)
    default_name: Any = (
        default.get('name') if isinstance(default, dict) else default
    )
    # The config's changes to its method apply to that method alone.
    specs = [
        resolve_method(default if name == default_name else name)
        for name in dict.fromkeys(methods) or [default_name]
    ]
    names = [method.name for method in specs]
    if len(set(names)) < len(names):
        raise InputError(f'Two of the methods {names} share a name.')
    seeds = seeds or [cfg.get('randomness', {}).get('seed') or 0]
    seeds = list(map(check_seed, dict.fromkeys(seeds)))
    default_dir = Path('work_dirs', Path(cfg.filename or 'run').stem)
    work_dir = Path(work_dir or cfg.get('work_dir') or default_dir).absolute()
    experiment = _Experiment(cfg.to_dict(), work_dir, specs)
    with lock_directory(work_dir):
        return [
            result
            for seed, method in product(seeds, specs)
            for result in experiment.run_method(method, seed)
        ]


def _broadcast_object(value: Any) -> Any:
    """Return rank 0's ``value``, so that all ranks take the same path."""
    values = [value]
    broadcast_object_list(values)
    return values[0]


class _Experiment:
    """One config in one directory. Its constructor checks every step."""

    def __init__(
        self, cfg: dict, work_dir: Path, methods: list[MethodSpec]
    ) -> None:
        self.cfg = cfg
        self.work_dir = work_dir
        self.fingerprints = Fingerprints()
        self.baseline = resolve_method('finetune')
        continual = cfg['continual']
        self.scenario = Scenario.build(continual.get('scenario'))
        self.first_step = self.scenario.check_step(continual.get('step', 0))
        self.previous = continual.get('previous')
        previous_hash = None
        if self.first_step or self.previous:
            spec, _ = self._resolve_step(
                self.baseline, self.first_step, 0, self.previous
            )
            previous_hash = spec.previous_checkpoint.sha256
        configs = [
            self._resolve_step(self.baseline, step)[1]
            for step in range(len(self.scenario))
        ]
        for key in ('train_dataloader', 'test_dataloader'):
            if not cfg.get(key):
                raise InputError(f'The config has no {key}.')
        metrics = iterate_dicts(configs[0]['test_evaluator'])
        if 'IncrementalMetric' not in map(get_type_name, metrics):
            raise InputError('The test_evaluator has no IncrementalMetric.')
        self.test_data = self.fingerprints.hash_dataset(configs[-1], 'test')
        train_data = [
            self.fingerprints.hash_dataset(step_cfg, 'train')
            for step_cfg in configs[self.first_step :]
        ]
        input_hashes = train_data, self.test_data, previous_hash
        self.setting = hash_value([normalize_config(configs), *input_hashes])
        self.variants = {x.name: self._hash_method(x) for x in methods}
        self._read_results()

    def _hash_method(self, method: MethodSpec) -> str:
        """Validate ``method``, and hash its definition and its inputs."""
        values = [self.setting, normalize_config(asdict(method))]
        build_terms(method.terms), build_terms(method.base_terms)
        if method.branch and method.branch.verifier:
            find_weights(method.branch.verifier['checkpoint'], VERIFIER_OPTION)
        for step in range(self.first_step, len(self.scenario)):
            if method.start != 'unchanged':
                spec, cfg = self._resolve_step(method, step)
                self.fingerprints.hash_dataset(cfg, 'train')
                values.append(self.fingerprints.hash_replay_images(spec))
        return hash_value(values)

    def _resolve_step(
        self,
        method: MethodSpec,
        step: int,
        seed: int = 0,
        previous: Any = None,
    ) -> Step:
        continual = dict(self.cfg['continual'], method=method, step=step)
        continual['previous'] = previous
        if step != self.first_step:
            continual.pop('previous_classes', None)
        spec = StepSpec.from_config(continual)
        cfg = build_step_config(self.cfg, spec)
        cfg['randomness'] = dict(cfg.get('randomness', {}), seed=seed)
        if spec.from_previous:
            cfg['load_from'] = None  # it initialises step 0
        return spec, cfg

    def run_method(
        self, method: MethodSpec, seed: int
    ) -> Iterator[dict[str, Any]]:
        """Train, test and record the steps of one ``method`` and ``seed``."""
        checkpoint = None
        result: dict[str, Any] = {}
        for index in range(max(self.first_step - 1, 0), len(self.scenario)):
            label = method.name if index >= max(self.first_step, 1) else 'base'
            title = f'{label}, step {index}, seed {seed}:'
            if index < self.first_step:
                checkpoint = Path(self.previous).absolute()
                # From step 1 on, a branch continues only a composite model.
                is_composite = method.branch and index > 0
                step = self._resolve_step(
                    method if is_composite else self.baseline, index, seed
                )
                result = self._test_cached(
                    step, checkpoint, title, self.work_dir / 'given'
                )
            elif index > 0 and method.start == 'unchanged':
                result = derive_unchanged_result(result, index)
            else:
                previous = checkpoint if method.start == 'previous' else None
                step = self._resolve_step(method, index, seed, previous)
                checkpoint = self._train_cached(
                    step, f'{label}-step{index}-seed{seed}', title
                )
                result = self._test_cached(step, checkpoint, title)
                if index > 0 and step[0].curve:
                    result['curve'] = self._test_snapshots(
                        step, checkpoint, title
                    )
            result = dict(
                result,
                method=method.name,
                step=index,
                seed=seed,
                scenario=self.scenario.to_dict(),
                setting=self.setting,
                variant=self.variants[method.name],
                test_data=self.test_data,
            )
            if is_main_process():
                self._record_result(result)
            yield result

    def _train_cached(self, step: Step, label: str, title: str) -> Path:
        data_hash = self.fingerprints.hash_dataset(step[1], 'train')
        key = self.fingerprints.hash_training(*step, data_hash)
        key = _broadcast_object(key)
        name = re.sub(r'[^\w@.-]', '_', f'{label}-{key}')
        directory = next(self.work_dir.glob(f'*-{key}'), self.work_dir / name)
        checkpoint = _broadcast_object(directory) / 'model.pth'
        if not _broadcast_object(checkpoint.exists()):
            train_step(*step, checkpoint, title)
        return checkpoint

    def _test_cached(
        self,
        step: Step,
        checkpoint: Path,
        title: str,
        directory: Path | None = None,
    ) -> dict[str, Any]:
        key = self.fingerprints.hash_testing(*step, checkpoint)
        key = _broadcast_object(key)
        path = (directory or checkpoint.parent) / f'result-{key}.json'
        if not _broadcast_object(path.exists()):
            log_dir = path.parent / 'test'
            result = evaluate_step(
                *step, checkpoint, log_dir, self.work_dir, title
            )
            if result is not None:
                # A config may hold classes, which JSON cannot.
                result['config'] = json.loads(
                    json.dumps(step[1], default=repr)
                )
                write_results(path, [result])
        (result,) = _broadcast_object(is_main_process() and read_results(path))
        return dict(
            result, checkpoint=os.path.relpath(checkpoint, self.work_dir)
        )

    def _test_snapshots(
        self, step: Step, checkpoint: Path, title: str
    ) -> list[dict]:
        snapshots = SnapshotHook.list_snapshots(checkpoint.parent)
        paths = *_broadcast_object(snapshots), checkpoint
        results = (self._test_cached(step, path, title) for path in paths)
        keys = ('iters', 'map', 'old', 'new', 'f1')
        return [{key: result[key] for key in keys} for result in results]

    def _read_results(self) -> list[dict[str, Any]]:
        path = self.work_dir / 'results.json'
        return read_results(path) if path.exists() else []

    def _record_result(self, result: dict[str, Any]) -> None:
        """Add to ``results.json``, backing it up if a run is outdated."""
        recorded = self._read_results()
        identity = ('method', 'step', 'seed')
        runs = [
            run
            for run in recorded
            if run['setting'] == self.setting
            and (
                run['method'] != result['method']
                or run['variant'] == result['variant']
            )
            and (run == result or any(run[x] != result[x] for x in identity))
        ]
        if len(runs) < len(recorded):
            backup = self.work_dir / f'results-{hash_value(recorded)}.json'
            write_results(backup, recorded)
        if result not in runs:
            runs.append(result)
        write_results(self.work_dir / 'results.json', runs)
