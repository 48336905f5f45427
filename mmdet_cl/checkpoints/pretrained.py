"""Pretrained weights from the Hugging Face hub or a local path."""

import sys
from pathlib import Path

from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..utils.errors import InputError

_PREFIX = 'hf-hub:'
_FILE_NAME = 'model.safetensors'
_MAX_TIMEOUT_SECONDS = 2**31 // 1000


def _download_weights(repo_id: str) -> str:
    """Return the path of a repository's weights in the hub's cache."""
    # Imported here, since it would slow the start of every command.
    import huggingface_hub as hub

    path = hub.try_to_load_from_cache(repo_id, _FILE_NAME)
    if isinstance(path, str):
        return path
    print(f'Downloading {repo_id} from Hugging Face.', file=sys.stderr)
    # The hub's HTTP client raises OverflowError for a longer timeout.
    hub.constants.HF_HUB_ETAG_TIMEOUT = min(
        hub.constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS
    )
    return hub.hf_hub_download(repo_id, _FILE_NAME)


def find_weights(source: str, option: str) -> Path:
    """Return the path of a safetensors file, downloading it if necessary.

    Args:
        source: ``'hf-hub:<repository>'``, the file, or a directory that holds
            it as ``model.safetensors``.
        option: The option that takes a local path, for error messages.
    """
    if source.startswith(_PREFIX):
        try:
            return Path(_download_weights(source.removeprefix(_PREFIX)))
        except Exception as error:  # the hub's errors share no base class
            raise InputError(
                f'Cannot download {source} ({type(error).__name__}: '
                f'{" ".join(str(error).split())}) To work offline, give a '
                f'local copy as {option}.'
            ) from None
    path = Path(source).expanduser()
    path = path / _FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise InputError(
            f'{path}: no such file. {option} takes a .safetensors file, its '
            f'directory, or {_PREFIX}<repository>.'
        )
    return path


def load_weights(source: str, option: str) -> dict[str, Tensor]:
    """Load the file that ``find_weights(source, option)`` returns."""
    path = find_weights(source, option)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(
            f'{path} is truncated or is not a safetensors file ({error}).'
        ) from None


@CheckpointLoader.register_scheme(prefixes=_PREFIX)
def load_from_hub(name: str, map_location: object = None) -> dict[str, Tensor]:
    """Load ``name``, such as ``'hf-hub:timm/resnet18.tv_in1k'``."""
    return load_weights(name, 'model.backbone.init_cfg.checkpoint')
