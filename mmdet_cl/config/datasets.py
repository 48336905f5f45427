"""mmdet's dataset configs, converted to :class:`IncrementalDataset`."""

import os
from typing import Any

from ..utils.config_dicts import get_type_name
from ..utils.errors import InputError

_STOCK_TYPES = ('VOCDataset', 'XMLDataset', 'CocoDataset')
# The scenario names the classes and chooses the images.
_SUPERSEDED_KEYS = ('metainfo', 'filter_cfg')


def convert_dataset(cfg: dict, **step_args: Any) -> dict:
    """Convert ``cfg`` to an ``IncrementalDataset`` with ``step_args``."""
    if 'dataset' in cfg:
        return dict(cfg, dataset=convert_dataset(cfg['dataset'], **step_args))
    if get_type_name(cfg) == 'ConcatDataset':
        cfg = _merge_datasets(list(map(_convert_stock, cfg['datasets'])))
    elif get_type_name(cfg) != 'IncrementalDataset':
        cfg = _convert_stock(cfg)
    return dict(cfg, **step_args)


def get_inner_dataset(cfg: dict) -> dict:
    """Return the innermost dataset config of ``cfg``."""
    return get_inner_dataset(cfg['dataset']) if 'dataset' in cfg else cfg


def get_label_files(cfg: dict) -> list[str]:
    """Return the label paths of the ``IncrementalDataset`` config ``cfg``."""
    if not (files := cfg.get('ann_file')):
        raise InputError(f'The {get_type_name(cfg)} has no ann_file.')
    return [
        os.path.join(cfg.get('data_root', ''), file)
        for file in ([files] if isinstance(files, str) else files)
    ]


def get_image_dirs(cfg: dict) -> list[str | None]:
    """Return the image directory, if any, of each :func:`get_label_files`."""
    directories = cfg.get('img_dir')
    if isinstance(directories, str | None):
        directories = [directories] * len(get_label_files(cfg))
    root = cfg.get('data_root', '')
    return [None if x is None else os.path.join(root, x) for x in directories]


def _convert_stock(cfg: dict) -> dict:
    dataset_type = get_type_name(cfg)
    if dataset_type not in _STOCK_TYPES:
        raise InputError(
            f'A scenario cannot be applied to {dataset_type}. Use '
            f'IncrementalDataset, or {", ".join(_STOCK_TYPES)}, alone or in a '
            'ConcatDataset.'
        )
    cfg = {key: cfg[key] for key in cfg if key not in _SUPERSEDED_KEYS}
    root, prefix = cfg.pop('data_root', None) or '', cfg.pop('data_prefix', {})
    if dataset_type == 'CocoDataset':
        img_dir = prefix.get('img', '')
    else:
        img_dir = os.path.join(
            prefix.get('sub_data_root', ''),
            cfg.pop('img_subdir', 'JPEGImages'),
        )
        if cfg.pop('ann_subdir', 'Annotations') != 'Annotations':
            raise InputError(
                f'The {dataset_type} has a custom ann_subdir. Use '
                'IncrementalDataset with that directory as its ann_file.'
            )
    return dict(
        cfg,
        type='IncrementalDataset',
        ann_file=[os.path.join(root, cfg['ann_file'])],
        img_dir=[os.path.join(root, img_dir)],
    )


def _merge_datasets(parts: list[dict]) -> dict:
    """Merge ``parts``, since a protocol may leave one with no images."""
    files = [part.pop('ann_file')[0] for part in parts]
    image_dirs = [part.pop('img_dir')[0] for part in parts]
    if any(part != parts[0] for part in parts):
        raise InputError(
            'The parts of a ConcatDataset may differ only in '
            'their files, not in their pipeline or options.'
        )
    return dict(parts[0], ann_file=files, img_dir=image_dirs)
