"""Rewriting a user's config into the form that mmdet's tools all accept."""

from typing import Any

from mmdet import registry
from mmengine.config import Config
from mmengine.registry import Registry
from mmengine.utils import get_object_from_string

from ..utils.config_dicts import get_type_name, iterate_dicts

_TYPE_KEYS = ('type', 'resize_type', 'constructor')


def normalize_config(cfg: Config) -> Config:
    """Return ``cfg`` with registered names as types, and a default scope.

    A pure-Python config, or its dump, has import paths as types and no scope.
    Any other is returned unchanged, unless it has one of two settings that
    fail in a single process.
    """
    original, content = cfg.to_dict(), cfg.to_dict()
    if content.get('default_scope', '') is None:
        content['default_scope'] = 'mmdet'
    is_mmdet_scope = content.get('default_scope', 'mmdet') == 'mmdet'
    for part in list(iterate_dicts(content)):
        for key in _TYPE_KEYS if is_mmdet_scope else ():
            path = part.get(key)
            if isinstance(path, str) and '.' in path:
                part[key] = _find_registered_name(path)
                if part[key] != path:  # a name needs a scope
                    content['default_scope'] = 'mmdet'
        # It needs a process group and compiled mmcv. The weights are the same.
        if (
            isinstance(part.get('type'), str)
            and get_type_name(part) == 'MMSyncBN'
        ):
            part['type'] = 'SyncBN'
        if part.get('persistent_workers') and not part.get('num_workers'):
            part['persistent_workers'] = False  # torch rejects the combination
    if content == original:
        return cfg
    return Config(content, cfg.text, cfg.filename, cfg.env_variables)


def _find_registered_name(path: str) -> str:
    """Return the name for which mmdet builds the import ``path``, if any."""
    if path.count('.') == 1 and path.startswith('mm'):
        return path  # a scope and a name, such as 'mmdet.ResNet'
    target: Any = get_object_from_string(path)
    if not hasattr(target, '__name__'):
        return path
    for child in vars(registry).values():
        if not isinstance(child, Registry) or child.scope != 'mmdet':
            continue
        child.import_from_location()
        for name in (
            target.__name__,
            *child.module_dict,
            *child.root.module_dict,
        ):
            if (
                child.module_dict.get(name, child.root.module_dict.get(name))
                is target
            ):
                return name
    # mmdet finds NMS functions and RoI layers by their name in mmcv.ops.
    return target.__name__ if path.startswith('mmcv.ops.') else path
