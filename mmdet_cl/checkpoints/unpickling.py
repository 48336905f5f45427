"""Opening any mmdet checkpoint without running code from it.

``weights_only=True`` cannot replace this: it rejects the file format from
before torch 1.6, in which much of mmdet's model zoo is published. The objects
that stock mmdet saves beside the weights are never built here.
"""

import io
import pickle
import zipfile
from collections import Counter, OrderedDict
from types import SimpleNamespace
from typing import Any

import torch

_ALLOWED_GLOBALS = {
    'collections.Counter': Counter,  # MultiStepLR's milestones
    'collections.OrderedDict': OrderedDict,
    'torch.Size': torch.Size,
    'torch._utils._rebuild_tensor_v2': torch._utils._rebuild_tensor_v2,
    'torch._utils._rebuild_parameter': lambda tensor, *rest: tensor,
}
# Safety does not depend on this list, since none of it is imported. It
# separates objects that training saves from those that are rejected.
_STUBBED_PREFIXES = (
    'mmengine.', 'mmcv.', 'mmdet.', 'numpy.', 'pathlib.', 'collections.',
    'torch.', 'argparse.', 'datetime.', '_codecs.encode', 'builtins.getattr',
    'builtins.set', 'builtins.bytes', 'builtins.dict', 'builtins.list',
)  # fmt: skip


class UnsafePickleError(pickle.UnpicklingError):
    """The pickle references a global that is neither allowed nor stubbed."""


class _Stub:
    """A no-op placeholder for a class, a function or their result."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> '_Stub':
        return self

    __setstate__ = __setitem__ = append = extend = __call__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f'{module.replace("__builtin__", "builtins")}.{name}'
        if path in _ALLOWED_GLOBALS:
            return _ALLOWED_GLOBALS[path]
        if path.startswith(_STUBBED_PREFIXES):
            return _Stub
        raise UnsafePickleError(repr(path))


_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **kwargs: _Unpickler(file, **kwargs).load(),
)


def _remove_stubs(data: Any) -> Any:
    """Remove the stubs from every dict in ``data``."""
    stack, seen = [data], set()
    while stack:
        value = stack.pop()
        if id(value) in seen or not isinstance(value, dict | list | tuple):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            for key, item in list(value.items()):
                if item is _Stub or isinstance(item, _Stub):
                    del value[key]
        stack.extend(value.values() if isinstance(value, dict) else value)
    return data


def load_restricted(content: bytes) -> Any:
    """Load the tensors (on the CPU) and plain values in ``content``."""
    if content.startswith(b'PK'):
        # torch.load would pass such an archive to torch.jit.load.
        names = zipfile.ZipFile(io.BytesIO(content)).namelist()
        if any(name.lower().endswith('constants.pkl') for name in names):
            raise UnsafePickleError('a TorchScript program')
    # From memory, since torch unpacks a file on disk that is a tar archive.
    return _remove_stubs(
        torch.serialization.load(
            io.BytesIO(content), 'cpu', _PICKLE, weights_only=False
        )
    )
