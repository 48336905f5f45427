"""Paths of the shipped configs."""

from pathlib import Path

from .errors import InputError, suggest_name

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package, a checkout beside it.
CONFIG_ROOT = _PACKAGE / 'configs'
if not CONFIG_ROOT.is_dir():
    CONFIG_ROOT = _PACKAGE.parent / 'configs'


def config_path(name: str) -> str:
    """Return the absolute path of the shipped config ``name``, for ``_base_``.

    Example::

        _base_ = [__import__('mmdet_cl').config_path('demo/boards.py')]
    """
    path = CONFIG_ROOT / name
    if not path.is_file():
        paths = sorted(CONFIG_ROOT.glob('*/*.py'))
        known = (x.relative_to(CONFIG_ROOT).as_posix() for x in paths)
        raise InputError(
            f'No config named {name!r} is shipped. {suggest_name(name, known)}'
        )
    return str(path)
