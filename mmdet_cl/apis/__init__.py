"""The commands, as Python functions.

Each is imported when first used, since only some of them need torch.
"""

from importlib import import_module
from typing import Any

from .. import register_all

_TORCH_FREE_MODULES = {
    'anchors': 'anchor_shapes',
    'convert': 'labels',
    'report': 'reports',
    'score': 'labels',
    'split': 'labels',
    'tree': 'trees',
}
_TORCH_MODULES = {
    'add': 'addition',
    'browse': 'browse_dataset',
    'demo': 'demonstration',
    'download_voc': 'downloads',
    'edit': 'editing',
    'evaluate': 'evaluation',
    'export': 'onnx_export',
    'import_darknet': 'darknet',
    'merge': 'merging',
    'predict': 'prediction',
    'run': 'runs',
}
__all__ = sorted([*_TORCH_FREE_MODULES, *_TORCH_MODULES])


def __getattr__(name: str) -> Any:
    if name in _TORCH_MODULES:
        register_all()
    elif name not in _TORCH_FREE_MODULES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    module_name = (_TORCH_FREE_MODULES | _TORCH_MODULES)[name]
    return getattr(import_module(f'.{module_name}', __name__), name)
