"""Atomic writes and directory locks."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import WRITE_ERRNOS, InputError
from .ranks import is_rank_zero


def compute_short_hash(content: bytes) -> str:
    """Return the first 12 hex digits of the SHA-256 of ``content``."""
    return hashlib.sha256(content).hexdigest()[:12]


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to ``path`` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'{path.name}.{os.getpid()}.partial')
    try:
        yield partial
        with open(partial, 'ab') as file:
            os.fsync(file)
        partial.replace(path)
    except OSError as error:
        if error.errno in WRITE_ERRNOS and not error.filename:
            error.filename = str(path)  # write() does not set it
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Write ``content`` to ``path``, creating its parent directories."""
    with replace_atomically(path) as partial:
        partial.write_bytes(content)


@contextmanager
def lock_directory(directory: str | Path) -> Iterator[None]:
    """Lock ``directory`` against other runs, and delete its partial files.

    Rank 0 holds the lock. It is reentrant, and released if the process dies.
    """
    directory = Path(directory).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if is_rank_zero():
            lock = FileLock(
                directory / '.lock', blocking=False, is_singleton=True
            )
            try:
                stack.enter_context(lock)
            except Timeout:
                raise InputError(
                    f'Another run is using {directory}. Wait for it, or '
                    'choose another directory with --work-dir.'
                ) from None
            if lock.lock_counter == 1:
                for partial in directory.glob('*.[0-9]*.partial'):
                    partial.unlink()
        yield
