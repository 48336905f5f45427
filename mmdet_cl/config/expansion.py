"""The config of one step, generated from its ``StepSpec``."""

import copy
from typing import Any

from mmengine.config import Config

from ..models import ReservedShared2FCBBoxHead, get_adapter_class
from ..models.adapters import has_adapter
from ..models.detector_config import remove_pretrained_init
from ..models.terms import build_terms
from ..models.terms.detection import check_logits_available
from ..utils.config_dicts import get_type_name
from ..utils.errors import InputError
from .composite import (
    build_composite_config,
    check_plain_detector,
    get_class_tree,
    remove_incompatible_hooks,
)
from .datasets import (
    convert_dataset,
    get_image_dirs,
    get_inner_dataset,
    get_label_files,
)
from .method_spec import MethodSpec, get_custom_imports, resolve_method
from .normalization import normalize_config
from .step_spec import StepSpec


def expand_config(cfg: Config | dict) -> Config:
    """Resolve ``cfg.continual``, and generate the config of its step.

    A config without ``continual`` is returned unchanged.
    """
    cfg = cfg if isinstance(cfg, Config) else Config(cfg)
    if 'continual' not in cfg:
        return cfg
    base = normalize_config(cfg).to_dict()
    spec = StepSpec.from_config(base['continual'])
    return Config(build_step_config(base, spec), cfg.text, cfg.filename)


def build_step_config(base: dict, spec: StepSpec) -> dict:
    """Return the config of one step, which mmengine's own ``Runner`` runs.

    It reads no data and changes neither argument.

    Args:
        base: The user's config. Its ``continual`` is not read.
        spec: The step.
    """
    cfg = copy.deepcopy({k: x for k, x in base.items() if k != 'continual'})
    method = spec.method
    if not isinstance(cfg.get('model'), dict) or 'type' not in cfg['model']:
        raise InputError('The config has no model.')
    if method.imports and (spec.step > 0 or method.base_terms):
        imports = [*get_custom_imports(cfg), *method.imports]
        cfg['custom_imports'] = dict(imports=imports)
    if spec.step > 0 and not spec.from_previous:
        _check_shared_labels(cfg.get('train_dataloader'), spec)
    cfg = select_step_values(cfg, spec.step if spec.from_previous else 0)
    model = cfg['model']
    if 'tta_cfg' in model:
        raise InputError(
            '--tta is not supported. ContinualCenterNet has its own flip '
            'test, `model.test_cfg.flip_test`.'
        )
    if get_type_name(model) == 'ContinualCenterNet':
        model.setdefault('precision', spec.precision)
        model.setdefault('optimize', spec.fast_path)
    for split in ('train', 'val', 'test'):
        _expand_data(cfg, split, spec)

    hook: dict = dict(type='ContinualHook', context=spec.to_dict())
    hooks = list(cfg.get('custom_hooks') or ())
    if spec.step > 0 and method.branch:
        steps = spec.scenario.steps[: spec.step + 1]
        cfg['model'] = build_composite_config(model, steps, method.branch)
        hooks = remove_incompatible_hooks(cfg)
        hook.update(
            type='BranchHook',
            test_pipeline=_get_test_pipeline(cfg),
            shared=method.branch.shared,
            checkpoint=(method.branch.verifier or {}).get('checkpoint'),
        )
    else:
        cfg['model'] = _build_distillation_config(model, spec)
    cfg['custom_hooks'] = [hook, dict(type='PlainCheckpointHook'), *hooks]
    if spec.step > 0 and spec.curve:
        cfg['custom_hooks'].append(dict(type='SnapshotHook', iters=spec.curve))
    return copy.deepcopy(cfg)  # so that no part is shared with another


def select_step_values(value: Any, step: int) -> Any:
    """Replace each ``dict(per_step=[...])`` in ``value`` by item ``step``."""
    if isinstance(value, dict):
        if 'per_step' not in value:
            return {k: select_step_values(x, step) for k, x in value.items()}
        choices = value['per_step']
        if len(value) > 1 or not (
            isinstance(choices, list | tuple) and choices
        ):
            raise InputError(
                f'Cannot read {value}. Write a value for each step, as in '
                'dict(per_step=[12, 4]).'
            )
        return choices[min(step, len(choices) - 1)]
    if isinstance(value, list | tuple):
        return type(value)(select_step_values(item, step) for item in value)
    return value


def build_student_config(model: dict, spec: StepSpec) -> dict:
    """Return the plain detector ``model`` with the classes of ``spec``."""
    check_plain_detector(model, spec.method.name)
    model = copy.deepcopy(model)
    adapter, scenario = get_adapter_class(model), spec.scenario
    adapter.set_classes(model, spec.classes)
    capacity = ReservedShared2FCBBoxHead.check_capacity(
        adapter.get_capacity(model), len(scenario.new_classes(0))
    )
    if (reserve := spec.method.reserve) is not None:
        capacity = (capacity or len(scenario.classes)) if reserve else None
    # A step with more classes than the capacity widens it.
    adapter.set_capacity(model, capacity and max(capacity, len(spec.classes)))
    if spec.from_previous:
        remove_pretrained_init(model)
    return model


def select_terms(model: dict, method: MethodSpec) -> dict:
    """Return the terms with which ``method`` trains the detector ``model``.

    Without a dedicated adapter, ``gt-prime`` keeps only its pseudo-labels, and
    any other term that needs logits is refused.
    """
    terms = dict(method.terms)
    if has_adapter(model):
        return terms
    if method.name == 'gt-prime':
        defaults = resolve_method('gt-prime').terms
        # A term that the user changed is refused, not ignored.
        for name in ('det', 'distill'):
            if 'gt_prime' in terms and terms.get(name) == defaults[name]:
                del terms[name]
    check_logits_available(
        build_terms({**method.base_terms, **terms}),
        model,
        f'The method {method.name!r}',
    )
    return terms


def _build_distillation_config(model: dict, spec: StepSpec) -> dict:
    base_terms = dict(det=dict(type='DetectionTerm'), **spec.method.base_terms)
    student = build_student_config(model, spec)
    terms = select_terms(student, spec.method)
    return dict(
        student,
        type='DistillationDetector',
        detector_type=model['type'],
        terms=terms if spec.step > 0 else base_terms,
        fresh=spec.from_previous and spec.method.fresh,
        fast_path=spec.fast_path,
    )


def _get_test_pipeline(cfg: dict) -> list[dict]:
    if not (loader := cfg.get('test_dataloader') or cfg.get('val_dataloader')):
        raise InputError(
            'The method `branch` needs the pipeline of a test_dataloader.'
        )
    return get_inner_dataset(loader['dataset'])['pipeline']


def _check_shared_labels(loader: dict | None, spec: StepSpec) -> None:
    """Reject per-step label files: training from scratch needs them all."""
    if loader is None:
        return
    first, last = (
        get_label_files(get_inner_dataset(convert_dataset(dataset)))
        for step in (0, spec.step)
        for dataset in [select_step_values(loader['dataset'], step)]
    )
    if first != last:
        raise InputError(
            f'{spec.method.name!r} trains on all data so far, so list every '
            'label file in `ann_file` instead of giving them `per_step`.'
        )


def _expand_data(cfg: dict, split: str, spec: StepSpec) -> None:
    loader = cfg.get(f'{split}_dataloader')
    if loader is None:
        return
    if 'dataset' not in loader:
        raise InputError(f'The {split}_dataloader has no dataset.')
    step_args: dict = dict(scenario=spec.scenario.to_dict(), step=spec.step)
    loader['dataset'] = convert_dataset(loader['dataset'], **step_args)
    if not loader.get('num_workers'):  # torch rejects the combination
        loader.pop('persistent_workers', None)
    if split == 'train':
        return
    dataset = get_inner_dataset(loader['dataset'])
    dataset['test_mode'] = True
    step_args['ann_file'] = get_label_files(dataset)
    if any(directories := get_image_dirs(dataset)):
        step_args['img_dir'] = directories
    if tree := get_class_tree(cfg['model']):
        step_args['tree'] = tree
    key = f'{split}_evaluator'
    metrics = cfg.get(key) or dict(type='IncrementalMetric')
    metrics = [
        _expand_metric(metric, step_args)
        for metric in (metrics if isinstance(metrics, list) else [metrics])
    ]
    cfg[key] = metrics[0] if len(metrics) == 1 else metrics


def _expand_metric(metric: dict, step_args: dict) -> dict:
    """Replace mmdet's box metrics, which would name classes by position."""
    metric_type = get_type_name(metric)
    if metric_type == 'VOCMetric':
        metric = dict(metric=metric.get('eval_mode', '11points'))
    elif metric_type == 'CocoMetric':
        if metric.get('format_only') or metric.get('outfile_prefix'):
            raise InputError(
                'CocoMetric would write the wrong category ids for a '
                "scenario's class order. Use --out to save detections."
            )
        metric = dict(metric='coco')
    elif metric_type != 'IncrementalMetric':
        return metric
    return dict(metric, type='IncrementalMetric', **step_args)
