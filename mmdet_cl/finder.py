"""Supplies ``mmcv._ext`` and ``pkgutil.find_loader`` where they are missing.

mmdet's ``tools/test.py`` and ``DetInferencer`` need both before they read a
config, so ``setup.py`` has a ``.start`` file run a copy of this module
whenever Python starts. At module level it must therefore import only what
``site`` has already imported.
"""

import pkgutil
import sys


class MMCVExtFinder:
    """Last on ``sys.meta_path``, so that it never shadows compiled mmcv."""

    @staticmethod
    def find_spec(
        name: str, path: object = None, target: object = None
    ) -> object:
        if name != 'mmcv._ext':
            return None
        from importlib import util
        from pathlib import Path

        package = util.find_spec('mmdet_cl')
        if package is None or package.origin is None:
            return None
        # Loaded by path: importing mmdet_cl here would import mmcv.ops,
        # whose import is still in progress.
        return util.spec_from_file_location(
            name, Path(package.origin).parent / 'ops' / '__init__.py'
        )


def find_loader(fullname: str) -> object:
    """Return the loader of module ``fullname``, or None if it is not found.

    Python 3.14 removed this from ``pkgutil``; mmengine and mmcv still call it.
    """
    from importlib import util

    try:
        spec = util.find_spec(fullname)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ImportError(
            f'Cannot find a loader for {fullname!r}: {error}'
        ) from error
    return None if spec is None else spec.loader


def install() -> None:
    """Install the finder and ``find_loader``, unless they are installed."""
    vars(pkgutil).setdefault('find_loader', find_loader)
    names = [getattr(finder, '__name__', '') for finder in sys.meta_path]
    if MMCVExtFinder.__name__ not in names:
        sys.meta_path.append(MMCVExtFinder)  # type: ignore[arg-type]
