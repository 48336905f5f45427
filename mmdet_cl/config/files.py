"""Reading a user's config."""

import copy
from collections.abc import Mapping
from pathlib import Path

from mmengine.config import Config

from ..utils.errors import InputError, wrap_config_errors
from ..utils.paths import CONFIG_ROOT
from .normalization import normalize_config
from .zoo import ZOO_PREFIX, find_zoo_config


def load_config(
    path: str | Path | Config, options: Mapping | None = None
) -> Config:
    """Load the config ``path``, and apply ``options`` as ``--cfg-options``.

    A path that does not exist is also resolved against the shipped configs,
    with or without a leading ``configs/``, and then against mmdet's zoo: a
    model name, an alias or an ``mmdet::`` path.
    """
    if isinstance(path, Config):
        cfg = copy.deepcopy(path)
        cfg.merge_from_dict(dict(options or {}))
        return normalize_config(cfg)
    path = Path(path)
    candidates = (path, CONFIG_ROOT / path, CONFIG_ROOT.parent / path)
    resolved = next(filter(Path.is_file, candidates), None)
    # A missing .py file is a mistake, even if the zoo has one of that name.
    is_name = len(path.parts) == 1 and path.suffix != '.py'
    if resolved is None and (is_name or str(path).startswith(ZOO_PREFIX)):
        resolved = find_zoo_config(path.as_posix())
    if resolved is None:
        raise InputError(f'{path}: no such config.')
    with wrap_config_errors(f'{path}: cannot read the config'):
        cfg = Config.fromfile(resolved)
        cfg.merge_from_dict(dict(options or {}))
        return normalize_config(cfg)
