"""``continual.add``, resolved into the last step of a scenario."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config
from mmengine.registry import init_default_scope

from ...annotations import ImageRecord, preparation
from ...annotations.duplicates import remove_training_copies
from ...annotations.replay_sources import REPLAY_SOURCE_KEYS
from ...checkpoints import read_checkpoint
from ...config import MethodSpec, StepSpec, build_step_config, resolve_method
from ...config.composite import check_plain_detector, get_class_tree
from ...config.expansion import select_step_values, select_terms
from ...datasets.masks import is_valid_mask
from ...structures.scenario import Scenario
from ...utils.errors import InputError, check_keys, format_names
from ..branch_fitting import check_boxes
from .branch_plan import (
    build_addition_config,
    build_composite,
    plan_branch,
    use_branch_augmentation,
)
from .data import check_negatives, read_data, read_image_directory
from .export import (
    build_exported_config,
    build_loader_config,
    build_test_loader_config,
)
from .history import (
    HISTORY_KEY,
    build_history_entry,
    copy_history,
    exclude_images,
)
from .inputs import (
    check_model,
    check_out_dir,
    load_previous_model,
    save_reduced_checkpoint,
)
from .options import AddClassesOptions
from .outputs import INPUTS_DIRECTORY
from .plain_detector import check_class_count, unwrap_detector
from .preflight import run_preflight
from .same_network_plan import (
    choose_schedule,
    protect_confused_classes,
    remove_small_step_term,
    should_freeze_backbone,
)
from .schedule import build_schedule, prepare_short_run


class AdditionPlan(NamedTuple):
    """The training run of one ``add``.

    Attributes:
        spec: Its step, which holds the previous checkpoint already.
        training_config: The step's config, which determines the weights.
        report_hook: The config of the hook that writes the results.
        train_images: The images that it trains on.
    """

    spec: StepSpec
    training_config: dict
    report_hook: dict
    train_images: list[ImageRecord]

    def build_config(self) -> dict:
        """Return ``training_config`` with ``report_hook``."""
        hooks = [*self.training_config['custom_hooks'], self.report_hook]
        return dict(self.training_config, custom_hooks=hooks)


def _apply_options(
    method: MethodSpec, options: AddClassesOptions
) -> MethodSpec:
    """Return ``method`` with those ``options`` that belong to it."""
    if method.start != 'previous':
        raise InputError(
            f'The method {method.name!r} does not train the given model.'
        )
    paths = options.get_paths()
    if source_paths := {k: paths[k] for k in REPLAY_SOURCE_KEYS if k in paths}:
        sources = {
            **method.replay_sources,
            **source_paths,
            'rename': options.rename,
        }
        method = replace(method, replay_sources=sources)
    branch = method.branch
    for key in ('verifier', 'keep_old_labels'):
        if getattr(options, key) and not (branch and branch.verifier):
            raise InputError(
                f'The method {method.name!r} has no verifier, so it does '
                f'not accept {key}. Use branch.'
            )
    if branch and branch.verifier and options.verifier:
        verifier = dict(branch.verifier, checkpoint=options.verifier)
        branch = branch._replace(verifier=verifier)
    if branch and options.keep_old_labels:
        branch = branch._replace(keep_old_labels=True)
    return replace(method, branch=branch)


def plan_addition(config: Config) -> AdditionPlan:
    """Resolve ``continual.add``, reading the checkpoint and the labels once.

    When all of them are checked, the labels are written as COCO files.

    Args:
        config: The user's config, with ``continual.add``.
    """
    cfg = copy.deepcopy(config.to_dict())
    continual = cfg.pop('continual')
    keys = ('add', 'method', 'precision', 'fast_path')
    check_keys(continual, keys, '`continual`, beside `add`')
    options = AddClassesOptions.from_config(continual.pop('add'))
    cfg = select_step_values(cfg, 1)
    for key in ('model', 'train_dataloader', 'test_dataloader', 'work_dir'):
        if not cfg.get(key):
            source = config.filename or 'The config'
            raise InputError(f'{source} has no {key}.')
    out_dir = Path(options.out_dir or cfg['work_dir']).absolute()
    inputs = config.filename, options.checkpoint, options.data, options.val
    check_out_dir(out_dir, inputs)
    init_default_scope(cfg.get('default_scope', 'mmdet'))

    stored = read_checkpoint(options.checkpoint, options.old_classes)
    previous = unwrap_detector(cfg, stored)
    is_unwrapped = previous is not stored
    old_classes = Scenario([previous.classes]).classes
    adapter, truncated = check_model(cfg['model'], previous, options)
    previous = previous._replace(weights=previous.weights | truncated)
    data = read_data(options, cfg, previous)
    train, val, new_classes = data.train, data.val, data.new_classes
    steps = [len(old_classes), len(new_classes)]
    scenario = Scenario(steps, [*old_classes, *new_classes], protocol='all')
    classes, tree = scenario.classes, get_class_tree(cfg['model'])
    # A branch learns neither a hierarchy nor images without boxes.
    needs_auto = tree or not all(image.boxed for image in train)
    method = continual.pop('method', 'auto' if needs_auto else 'branch')
    method = _apply_options(resolve_method(method), options)

    if data.improved_classes and not method.branch:
        raise InputError(
            f'The model already has {format_names(data.improved_classes)}, '
            f'and the method {method.name!r} learns only new classes. More '
            'images of a known class need the method branch.'
        )
    learned = data.improved_classes + new_classes
    negatives = []
    if options.negatives:
        negatives = read_image_directory(options.negatives)
        check_negatives(negatives, train + val, learned, options.negatives)
        val = remove_training_copies(negatives, val, options.val or 'DATA')
    if not (method.branch and method.branch.verifier):
        train, negatives = train + exclude_images(negatives, train), []

    exported = copy.deepcopy(cfg)
    cfg.pop(HISTORY_KEY, None)
    prepare_short_run(cfg)
    hooks, is_frozen = cfg['custom_hooks'], False
    if method.branch:
        check_boxes(sum(not image.boxed for image in train))
        check_class_count(cfg['model'], len(learned))
        exported['model'] = build_addition_config(
            exported['model'], old_classes, data, method.branch
        )
        cfg['model'] = copy.deepcopy(exported['model'])
        use_branch_augmentation(cfg)
        model = build_composite(cfg['model'], previous, classes)
        has_masks = run_preflight(
            model, cfg, previous, data, options, continual
        )
        branch, defaults = plan_branch(
            model, cfg, train, classes, method.branch
        )
        method = replace(method, branch=branch)
    else:
        check_plain_detector(cfg['model'], method.name)
        check_class_count(cfg['model'], len(classes))
        select_terms(cfg['model'], method)  # it may refuse the method
        if adapter is None:
            adapter, _ = load_previous_model(cfg['model'], previous, options)
        has_masks = run_preflight(
            adapter.model, cfg, previous, data, options, continual
        )
        method = remove_small_step_term(method)
        if is_frozen := should_freeze_backbone(cfg, previous, data, method):
            use_branch_augmentation(cfg)
            method = protect_confused_classes(method)
        defaults = choose_schedule(adapter, is_frozen)
        hooks.append(dict(type='FreezeBatchNormHook'))

    inputs_dir = out_dir / INPUTS_DIRECTORY
    train_file = preparation.write_coco(inputs_dir, 'train', train, classes)
    val_file = preparation.write_coco(inputs_dir, 'val', val, classes)
    if truncated or is_unwrapped:
        previous = save_reduced_checkpoint(
            previous, inputs_dir, bool(truncated)
        )
    spec = StepSpec.from_config(
        dict(
            continual,
            scenario=scenario,
            step=1,
            method=method,
            previous=previous.path,
            previous_classes=options.old_classes,
        )
    )
    spec.previous_checkpoint = previous
    schedule = build_schedule(cfg, options, len(train), defaults)
    cfg.update(
        schedule,
        train_dataloader=build_loader_config(
            schedule['train_dataloader'], train_file, classes
        ),
        test_dataloader=build_test_loader_config(cfg, val_file, classes),
        test_cfg=dict(type='TestLoop'),
        test_evaluator=dict(type='IncrementalMetric', metric='area'),
        **dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator')),
    )
    copy_history(exported, options.checkpoint, out_dir)
    exported[HISTORY_KEY] = [
        *(exported.get(HISTORY_KEY) or ()),
        build_history_entry(train_file, val_file, classes, learned),
    ]
    if data.lost_classes:  # so that no later run supersedes their branches
        entry = build_history_entry('', '', classes, data.lost_classes)
        exported[HISTORY_KEY].append(entry)
    tests_masks = has_masks and all(
        is_valid_mask(box.mask, image.height, image.width)
        for image in val
        for box in image.boxes
        if box.name in classes
    )
    exported = build_exported_config(exported, classes, val_file, tests_masks)
    report_hook = dict(
        type='AdditionHook',
        context=spec.to_dict(),
        config=Config(exported).pretty_text,
        out_dir=str(out_dir),
        tree=tree,
        header=dict(
            score_thr=options.score_thr,
            old_classes=list(old_classes),
            new_classes=new_classes,
            improved_classes=data.improved_classes,
            method=method.name,
            shared=method.branch and method.branch.shared,
            epochs=schedule['train_cfg']['max_epochs'],
            batch_size=schedule['train_dataloader']['batch_size'],
            train_images=len(train),
            val_images=len(val),
            held_back=options.val is None,
        ),
    )
    step_config = build_step_config(cfg, spec)
    if is_frozen:
        step_config['model']['freeze_backbone'] = True
    if negatives:
        file = preparation.write_coco(
            inputs_dir, 'negatives', negatives, classes
        )
        step_config['custom_hooks'][0]['negatives'] = str(file)
    return AdditionPlan(spec, step_config, report_hook, train + negatives)
