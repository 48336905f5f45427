"""Adds to the build what pyproject.toml cannot express."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

FINDER = '_mmdet_cl_finder'


class BuildPy(build_py):
    """Also ship the configs, and the start-up hook in ``finder.py``."""

    def run(self):
        super().run()
        if self.editable_mode:
            # An editable wheel ignores build_lib, and reads configs in place.
            root = Path(self.get_finalized_command('install').install_lib)
        else:
            root = Path(self.build_lib)
            configs = root / 'mmdet_cl' / 'configs'
            shutil.rmtree(configs, ignore_errors=True)
            shutil.copytree(
                'configs',
                configs,
                ignore=shutil.ignore_patterns('__pycache__'),
            )
        # A top-level copy, so that starting Python does not import torch.
        shutil.copyfile('mmdet_cl/finder.py', root / f'{FINDER}.py')
        (root / 'mmdet_cl.start').write_text(f'{FINDER}:install\n')


setup(cmdclass={'build_py': BuildPy})
