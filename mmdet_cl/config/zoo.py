"""Finding the configs that mmdet's wheel holds."""

from functools import cache
from pathlib import Path

from mmengine.infer import BaseInferencer

from ..utils.errors import InputError, suggest_name

ZOO_PREFIX = 'mmdet::'


def _get_zoo_root() -> Path:
    return Path(BaseInferencer._get_repo_or_mim_dir('mmdet'))


@cache
def _index_zoo() -> dict[str, Path]:
    """Return each config by its lower-case name, alias and file name."""
    root = _get_zoo_root()
    paths: dict[str, Path] = {}
    for model in BaseInferencer._get_models_from_metafile(str(root)):
        aliases = model.get('Alias', [])
        aliases = [aliases] if isinstance(aliases, str) else aliases
        if (path := root / model.get('Config', '')).is_file():
            for name in (model['Name'], *aliases):
                paths.setdefault(name.lower(), path)
    for path in sorted(root.glob('configs/[!_]*/**/*.py')):
        paths.setdefault(path.stem.lower(), path)
    return paths


def find_zoo_config(name: str) -> Path:
    """Return the config that ``name`` identifies in mmdet's zoo.

    Args:
        name: A model name or alias, as for ``DetInferencer``; a config's file
            name without ``.py``; or ``mmdet::`` and a path below ``configs``.
    """
    if name.startswith(ZOO_PREFIX):
        root = _get_zoo_root() / 'configs'
        relative = name.removeprefix(ZOO_PREFIX).removesuffix('.py') + '.py'
        if (root / relative).is_file():
            return root / relative
        known = [x.relative_to(root).as_posix() for x in root.rglob('*.py')]
    elif (relative := name.lower()) in _index_zoo():
        return _index_zoo()[relative]
    else:
        known = list(_index_zoo())
    hint = suggest_name(relative, known)
    raise InputError(
        f"{name}: no such config, as a file or in mmdet's zoo."
        + (f' {hint}' if hint.endswith('?') else '')
    )
