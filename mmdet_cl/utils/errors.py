"""Errors and warnings for invalid user input."""

import errno
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Real

WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_PACKAGES = ('mmdet_cl', 'mmdet', 'mmengine', 'mmcv')
_ARGUMENT_MISMATCH = re.compile('unexpected keyword arg|missing . required')


class InputError(ValueError):
    """A config, an argument or a file is invalid."""


class InputWarning(UserWarning):
    """The input is usable, but part of it is skipped or suspicious."""


class MissingMMCVError(ImportError):
    """Neither mmcv nor mmcv-lite is installed."""


def warn_input(message: str) -> None:
    """Issue ``message`` as an :class:`InputWarning`."""
    warnings.warn(message, InputWarning, stacklevel=2)


def format_names(names: Iterable[object], limit: int = 8) -> str:
    """Quote the first ``limit`` of ``names``, and count the remainder."""
    quoted = [repr(name) for name in names]
    more = f' and {len(quoted) - limit} more' if len(quoted) > limit else ''
    return ', '.join(quoted[:limit]) + more


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a hint with the closest of ``known`` to ``name``, or all."""
    by_lower = {other.lower(): other for other in known}
    if matches := get_close_matches(name.lower(), by_lower, n=1, cutoff=0.75):
        return f'Did you mean {by_lower[matches[0]]!r}?'
    return f'Known: {format_names(by_lower.values(), 25) or "none"}.'


def check_keys(cfg: Mapping, known: Sequence[str], cfg_name: str) -> None:
    """Raise if ``cfg``, called ``cfg_name``, has a key not in ``known``."""
    for key in cfg.keys() - set(known):
        raise InputError(
            f'Unknown key {key!r} in {cfg_name}. {suggest_name(key, known)}'
        )


def check_fraction(value: float, name: str) -> float:
    """Return ``value``, the parameter ``name``, if it is in [0, 1]."""
    if not isinstance(value, Real) or not 0 <= value <= 1:
        raise InputError(f'{name} must be in [0, 1], got {value!r}.')
    return value


def check_format(path: object, version: int, max_version: int) -> None:
    """Raise if the format ``version`` of ``path`` exceeds ``max_version``."""
    if version > max_version:
        raise InputError(
            f'{path} has format {version}, but this release reads up to '
            f'{max_version}. Upgrade mmdet-cl.'
        )


def check_seed(seed: int) -> int:
    """Return ``seed`` if it is a valid NumPy seed."""
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise InputError(f'`seed` must be in [0, 2**32 - 1], got {seed!r}.')
    return seed


def _is_internal_error(error: BaseException) -> bool:
    """Return whether mmdet_cl, not OpenMMLab, raised ``error``."""
    if isinstance(error, TypeError) and _ARGUMENT_MISMATCH.search(str(error)):
        return False  # also raised where a subclass passes its arguments on
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        package = frame.f_globals.get('__name__', '').partition('.')[0]
        # This module has a frame in every traceback that it handles.
        if package in _PACKAGES and frame.f_globals is not globals():
            return package == 'mmdet_cl'
    return False


@contextmanager
def wrap_config_errors(
    message: str = 'Cannot build what the config describes',
) -> Iterator[None]:
    """Raise a config's failure as an ``InputError`` prefixed by ``message``.

    A config passes arguments to constructors, so a mistake in it may raise any
    type. An error that this package raises is a bug, and keeps its traceback.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError) and cause.errno in WRITE_ERRNOS:
            raise cause from None
        if _is_internal_error(error):
            raise
        text = ' '.join(str(cause).split())
        raise InputError(
            f'{message}: {type(cause).__name__}: {text}'
        ) from error
