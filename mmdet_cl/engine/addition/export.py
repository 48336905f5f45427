"""The config that ``add`` writes, which stock MMDetection can load."""

import copy
from collections.abc import Sequence
from pathlib import Path

from mmdet import registry

from ...config.composite import is_composite, remove_incompatible_hooks
from ...config.method_spec import get_custom_imports
from ...models import get_adapter_class
from ...utils.config_dicts import get_type_name, iterate_dicts
from ...utils.errors import InputError

_REGISTRIES = (
    'MODELS', 'TASK_UTILS', 'DATASETS', 'TRANSFORMS', 'HOOKS', 'METRICS',
)  # fmt: skip
# Keys that are specific to one training run.
_RUN_KEYS = ('runner_type', 'work_dir', 'launcher', 'load_from', 'resume')


def _build_metainfo(classes: Sequence[str]) -> dict:
    """Return metainfo without the dataset's palette, which is too short."""
    return dict(classes=tuple(classes), palette=None)


def build_loader_config(
    loader: dict, path: Path, classes: Sequence[str], load_masks: bool = True
) -> dict:
    """Return ``loader`` reading ``classes`` from the COCO file ``path``.

    It loads masks if it did before and ``load_masks`` is true.
    """

    def replace_loading(step: dict) -> dict:
        if get_type_name(step) != 'LoadAnnotations':
            return step
        if load_masks and step.get('with_mask'):
            # Without poly2mask, mmdet ignores each object that has an RLE.
            return dict(step, with_seg=False, poly2mask=True)
        return dict(step, with_mask=False, with_seg=False)

    def replace_dataset(dataset: dict) -> dict:
        if get_type_name(dataset) == 'MultiImageMixDataset':
            return dict(dataset, dataset=replace_dataset(dataset['dataset']))
        inner = dataset.get('dataset') or dataset.get('datasets', [None])[0]
        if inner:
            return replace_dataset(inner)
        if not dataset.get('pipeline'):
            raise InputError(f'The {get_type_name(dataset)} has no pipeline.')
        return dict(
            type='CocoDataset',
            ann_file=str(path),
            data_prefix=dict(img=''),
            metainfo=_build_metainfo(classes),
            pipeline=list(map(replace_loading, dataset['pipeline'])),
        )

    return dict(loader, dataset=replace_dataset(loader['dataset']))


def find_test_pipeline(cfg: dict) -> list[dict]:
    """Return the pipeline of the config's ``test_dataloader``."""
    loader = build_loader_config(cfg['test_dataloader'], Path(), (), False)
    return loader['dataset']['pipeline']


def build_test_loader_config(
    cfg: dict, path: Path, classes: Sequence[str]
) -> dict:
    """Return ``cfg``'s test loader for ``classes`` in the file ``path``."""
    loader = build_loader_config(cfg['test_dataloader'], path, classes, False)
    loader['dataset']['test_mode'] = True
    sampler = dict(type='DefaultSampler', shuffle=False)
    if not loader.get('num_workers'):
        loader['persistent_workers'] = False
    return dict(loader, sampler=sampler, batch_sampler=None, drop_last=False)


def build_exported_config(
    user_cfg: dict,
    classes: Sequence[str],
    val: Path,
    tests_masks: bool = False,
) -> dict:
    """Return ``user_cfg`` for ``classes``, testing on the file ``val``.

    With ``tests_masks``, every object in ``val`` must have a mask.
    """
    cfg = copy.deepcopy(user_cfg)
    model = cfg['model']
    if is_composite(model):
        cfg['custom_hooks'] = remove_incompatible_hooks(cfg)
    else:
        adapter = get_adapter_class(model)
        adapter.set_classes(model, classes)
        if capacity := adapter.get_capacity(model):
            adapter.set_capacity(model, max(capacity, len(classes)))
    for part in iterate_dicts(cfg['train_dataloader']):
        if 'ann_file' in part:
            part['metainfo'] = _build_metainfo(classes)
    loader = build_test_loader_config(cfg, val, classes)
    metric: dict = dict(type='CocoMetric', ann_file=str(val), classwise=True)
    if tests_masks:
        # SOLO has only a mask head. A composite derives boxes from its masks.
        is_mask_only = 'mask_head' in model and not model.get('bbox_head')
        has_boxes = is_composite(model) or not is_mask_only
        metric['metric'] = ['bbox'] * has_boxes + ['segm']
    for split in ('val', 'test'):
        cfg[f'{split}_dataloader'] = loader
        cfg[f'{split}_evaluator'] = metric
        cfg[f'{split}_cfg'] = dict(type=f'{split.title()}Loop')
    return finalize_config(cfg)


def finalize_config(cfg: dict) -> dict:
    """Return ``cfg`` for any run, importing this plugin only if it uses it."""
    cfg = {k: x for k, x in cfg.items() if k not in _RUN_KEYS}
    imports = [x for x in get_custom_imports(cfg) if x != 'mmdet_cl']
    if any(map(_is_plugin_component, iterate_dicts(cfg))):
        imports.insert(0, 'mmdet_cl')
    cfg.pop('custom_imports', None)
    return dict(cfg, custom_imports=dict(imports=imports)) if imports else cfg


def _is_plugin_component(part: dict) -> bool:
    # mmdet 3.3.0's SSDHead predicts only with this plugin's fix.
    return (
        part.get('type') == 'SSDHead'
        or isinstance(part.get('type'), str)
        and any(
            getattr(registry, name)
            .module_dict.get(get_type_name(part), object)
            .__module__.startswith('mmdet_cl.')
            for name in _REGISTRIES
        )
    )
