"""Downloading checkpoints into torch's cache."""

import re
import sys
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch

from ..utils.errors import InputError
from ..utils.storage import compute_short_hash, write_bytes_atomically

_TIMEOUT_SECONDS = 60
_MAX_GIB = 4
# Model zoos end a file's name with a hash of its content.
_HASHED_NAME = re.compile(r'[\w.+-]+-[0-9a-f]{8,}\.pth')


def is_url(source: object) -> bool:
    """Return whether ``source`` is an HTTP or HTTPS URL."""
    return isinstance(source, str) and source.lower().startswith(
        ('http://', 'https://')
    )


def get_cache_path(url: str) -> Path:
    """Return the file in torch's cache for ``url``.

    A zoo's file keeps its name, so mmdet's tools share it. Any other is named
    by the whole URL, since many are called ``model.pth``.
    """
    name = url.rpartition('/')[2]
    if not _HASHED_NAME.fullmatch(name):
        name = f'url-{compute_short_hash(ascii(url).encode())}.pth'
    return Path(torch.hub.get_dir(), 'checkpoints', name)


def download_checkpoint(
    url: str, path: Path, validate: Callable[[bytes, str], object]
) -> None:
    """Write ``url`` to ``path``, unless ``validate(content, url)`` raises."""
    print(f'Downloading {url}', file=sys.stderr)
    content = bytearray()
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            while chunk := response.read(2**20):
                content += chunk
                if len(content) + (response.length or 0) > _MAX_GIB * 2**30:
                    raise ValueError(f'it exceeds the limit of {_MAX_GIB} GiB')
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(
            f'Cannot download {url}: {error}. To work offline, give a local '
            'copy.'
        ) from None
    validate(data := bytes(content), url)
    write_bytes_atomically(path, data)
