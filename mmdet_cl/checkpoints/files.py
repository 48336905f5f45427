"""Checkpoints that hold only tensors and plain values."""

import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlparse

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import (
    CheckpointLoader,
    get_external_models,
    get_torchvision_models,
)
from torch import Tensor

from ..structures.scenario import normalize_name
from ..utils.config_dicts import escape_config
from ..utils.errors import InputError, check_format, suggest_name
from ..utils.files import wrap_read_errors
from ..utils.storage import write_bytes_atomically
from .downloads import download_checkpoint, get_cache_path, is_url
from .unpickling import UnsafePickleError, load_restricted

CHECKPOINT_FORMAT = 1
_MODEL_ZOOS = {
    'torchvision': get_torchvision_models,
    'open-mmlab': get_external_models,
}


class Checkpoint(NamedTuple):
    """The content of a checkpoint file. ``classes`` are in output order."""

    path: str
    sha256: str
    weights: dict[str, Tensor]
    classes: tuple[str, ...]
    term_states: dict[str, dict]
    iters: int | None = None


def _parse_checkpoint(content: bytes, path: object) -> dict:
    """Deserialise the tensors and plain values in ``content``."""
    if str(path).endswith('last_checkpoint'):
        raise InputError(
            f'{path} only names a checkpoint. Give the .pth file.'
        )
    try:
        data = load_restricted(content)
    except UnsafePickleError as error:
        raise InputError(
            f'{path} is not loaded, since it could run code: it holds {error}.'
        ) from None
    except Exception as error:  # torch has no one type for a damaged file
        raise InputError(
            f'{path} is truncated or is not a checkpoint '
            f'({type(error).__name__}).'
        ) from None
    if not isinstance(data, dict):
        raise InputError(f'{path} holds no `state_dict` of weights.')
    match data:
        case {'meta': {'continual': {'format': int(file_format)}}}:
            check_format(path, file_format, CHECKPOINT_FORMAT)
    return data


def _load_file(filename: str, map_location: Any = None) -> dict:
    """Load a path or a URL, as a loader for ``CheckpointLoader``."""
    scheme, _, name = filename.partition('://')
    if scheme in _MODEL_ZOOS:
        urls = _MODEL_ZOOS[scheme]()
        if name not in urls:
            raise InputError(f'No {filename}. {suggest_name(name, urls)}')
        filename = urls[name]
    path = Path(filename).expanduser()
    if is_url(filename):  # named as by mmengine, which shares the cache
        name = Path(urlparse(filename).path).name
        path = Path(torch.hub.get_dir(), 'checkpoints', name)
        if not path.exists():
            download_checkpoint(filename, path, _parse_checkpoint)
    with wrap_read_errors(path, 'the checkpoint'):
        return _parse_checkpoint(path.read_bytes(), filename)


@contextmanager
def use_restricted_loaders() -> Iterator[None]:
    """Register loaders with mmengine that run no code from a checkpoint.

    The defaults execute a downloaded pickle, and reject a local one that
    stock MMDetection has saved.
    """
    prefixes = ['', *(f'{x}://' for x in ('http', 'https', *_MODEL_ZOOS))]
    loaders = {x: CheckpointLoader._schemes[x] for x in prefixes}
    CheckpointLoader.register_scheme(prefixes, _load_file, force=True)
    try:
        yield
    finally:
        for prefix, loader in loaders.items():
            CheckpointLoader.register_scheme(prefix, loader, force=True)


def resolve_checkpoint(source: str | Path) -> str:
    """Return the local path of ``source``, downloading a URL once."""
    if not is_url(source):
        return str(source)
    path = get_cache_path(str(source))
    if not path.exists():
        download_checkpoint(str(source), path, _parse_checkpoint)
    return str(path)


def load_checkpoint(path: str | Path) -> tuple[dict, str]:
    """Return the dict at ``path``, with ``state_dict``, and its SHA-256."""
    path = resolve_checkpoint(path)
    with wrap_read_errors(path, 'the checkpoint'):
        content = Path(path).expanduser().read_bytes()
    data = _parse_checkpoint(content, path)
    if 'state_dict' not in data:
        data = dict(state_dict=data)
    weights = data['state_dict']
    if not (
        isinstance(weights, dict)
        and weights
        and all(isinstance(value, Tensor) for value in weights.values())
    ):
        raise InputError(f'{path} holds no `state_dict` of weights.')
    return data, hashlib.sha256(content).hexdigest()


def read_checkpoint(
    path: str | Path, classes: Sequence[str] | None = None
) -> Checkpoint:
    """Read a checkpoint of this package, of mmdet 3 or of mmdet 2.

    Args:
        path: The checkpoint's file or URL. The result's ``path`` is local.
        classes: The names of its outputs, overriding the stored ones.
    """
    data, sha256 = load_checkpoint(path)
    classes = classes or get_checkpoint_classes(data)
    if not classes:
        raise InputError(
            f'{path} does not name its classes in `meta.dataset_meta`. List '
            'them in the order of its outputs, as --old-classes or '
            '`continual.previous_classes`.'
        )
    # mmengine has already swapped any averaged weights into `state_dict`.
    # mmdet 2 did too, but kept the others there under 'ema_'. Early
    # releases of mmdet 3 saved constants that the config now gives.
    weights = {
        key.removeprefix('module.'): tensor
        for key, tensor in data['state_dict'].items()
        if not key.startswith(
            ('ema_', 'data_preprocessor.mean', 'data_preprocessor.std')
        )
    }
    return Checkpoint(
        resolve_checkpoint(path),
        sha256,
        weights,
        tuple(map(normalize_name, classes)),
        data.get('term_states', {}),
        (data.get('meta') or {}).get('iter'),
    )


def write_checkpoint(
    path: Path,
    weights: Mapping[str, Tensor],
    classes: Sequence[str] = (),
    config: str = '',
) -> None:
    """Write ``weights``, ``classes`` and ``config`` atomically to ``path``."""
    meta: dict = dict(continual=dict(format=CHECKPOINT_FORMAT))
    if classes:
        meta['dataset_meta'] = dict(classes=tuple(classes), palette='random')
    if config:
        meta['cfg'] = escape_config(config)
    content = io.BytesIO()
    torch.save(dict(state_dict=weights, meta=meta), content)
    write_bytes_atomically(path, content.getvalue())


def get_checkpoint_classes(checkpoint: Mapping) -> tuple[str, ...] | None:
    """Return the class names stored in ``checkpoint``, if any."""
    meta = checkpoint.get('meta') or {}
    dataset_meta = meta.get('dataset_meta') or meta
    # mmdet's ConcatDataset gives a list if its parts differ in anything.
    names = {
        (classes,) if isinstance(classes, str) else tuple(classes or ())
        for part in (
            dataset_meta if isinstance(dataset_meta, list) else [dataset_meta]
        )
        for classes in [part.get('classes') or part.get('CLASSES')]
    }
    classes = names.pop()
    if names or not classes or not all(isinstance(n, str) for n in classes):
        return None
    return classes


def to_builtin_types(value: Any, key_path: str = 'checkpoint') -> Any:
    """Copy ``value`` so that ``torch.load(weights_only=True)`` loads it.

    ``key_path`` names it in errors. Dicts omit history buffers, which are in
    the log, and functions, which schedulers rebuild from the config.
    """
    if isinstance(value, Mapping):
        return {
            to_builtin_types(key, key_path): to_builtin_types(
                item, f'{key_path}.{key}'
            )
            for key, item in value.items()
            if not (callable(item) or isinstance(item, HistoryBuffer))
        }
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        sequence_type = tuple if isinstance(value, tuple) else list
        return sequence_type(
            to_builtin_types(item, key_path) for item in value
        )
    if isinstance(value, Tensor) or value is None:
        return value
    if isinstance(value, Path):
        return str(value)
    for builtin_type in (bool, int, float, str):
        if isinstance(value, builtin_type):
            return builtin_type(value)
    raise TypeError(
        f'{key_path} is a {type(value).__name__}. A checkpoint may '
        'hold only tensors and plain values.'
    )
