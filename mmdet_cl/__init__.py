"""Class-incremental detection for MMDetection.

Importing the package registers its components in mmdet's registries.
"""

import os
from importlib import import_module
from importlib.util import find_spec

from . import finder
from .structures.scenario import Scenario
from .utils.errors import InputError, MissingMMCVError
from .utils.paths import config_path
from .version import __version__

__all__ = [
    'InputError', 'Scenario', '__version__', 'config_path', 'register_all',
]  # fmt: skip


def register_all() -> None:
    """Import every module that registers a component."""
    if find_spec('mmcv') is None:
        raise MissingMMCVError(
            'MMDetection needs mmcv, which is not installed. For the build '
            'that needs no compiler, run: pip install "mmcv-lite==2.1.0"'
        )
    for name in ('datasets', 'models', 'evaluation', 'engine'):
        import_module(f'{__name__}.{name}')


# The start-up hook has not run if the package is only on PYTHONPATH.
finder.install()

# The command registers on demand, so that `--help` and `split` need no torch.
if os.getenv('MMDET_CL_REGISTER') != '0':
    register_all()
