"""Reading users' files, with errors that name the file."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError

_MAX_JSON_MIB = 4096
_READ_ERRORS = OSError, ValueError, SyntaxError, RecursionError, OverflowError


@contextmanager
def wrap_read_errors(path: Path | str, description: str) -> Iterator[None]:
    """Raise I/O, syntax and value errors as an ``InputError`` for ``path``.

    ``description`` names the expected content. Other errors are bugs.
    """
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(
            f'{path}: cannot read {description}: it does not fit in memory.'
        ) from None
    except _READ_ERRORS as error:
        reason = getattr(error, 'strerror', None) or error
        message = f'{path}: cannot read {description}: {reason}.'
        raise InputError(message) from None


@contextmanager
def wrap_parse_errors(path: Path | str, description: str) -> Iterator[None]:
    """Extend :func:`wrap_read_errors` to missing and mistyped fields.

    Bugs raise the same types, so enclose only access to unvalidated data.
    """
    with wrap_read_errors(path, description):
        try:
            yield
        except KeyError as error:
            raise ValueError(f'{error} is missing') from None
        except (TypeError, AttributeError, LookupError) as error:
            raise ValueError(error) from None


def check_size(path: Path | str, limit: int) -> None:
    """Raise ``ValueError`` if ``path`` is larger than ``limit`` MiB."""
    if os.path.getsize(path) > limit * 2**20:
        raise ValueError(f'the file is larger than the limit of {limit} MiB')


def _read_text(path: Path) -> str:
    """Return the text of ``path``, which is in UTF-8, UTF-16 or UTF-32."""
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content))


def read_json(
    path: Path, object_hook: Callable[[dict], Any] | None = None
) -> Any:
    """Parse the JSON file ``path``; ``object_hook`` is as for ``json``."""
    check_size(path, _MAX_JSON_MIB)
    return json.loads(_read_text(path), object_hook=object_hook)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and stripped text of each non-blank line."""
    lines = _read_text(path).splitlines()
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            yield number, line
