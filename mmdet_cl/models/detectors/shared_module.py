"""Running a frozen module once for several detectors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...optimization.prediction import use_prediction_weights

# A context variable, so that threads can predict with one model.
_outputs: ContextVar[dict[nn.Module, Any] | None] = ContextVar(
    'shared_outputs', default=None
)


@contextmanager
def reuse_shared_outputs(detectors: Iterable[nn.Module]) -> Iterator[None]:
    """Make the proxies in ``detectors`` return their sources' last outputs."""
    parts = (part for detector in detectors for part in detector.children())
    sources = [x.get_source() for x in parts if isinstance(x, SharedModule)]
    token = _outputs.set(dict.fromkeys(sources))
    try:
        yield
    finally:
        _outputs.reset(token)


def _clone_output(output: Any) -> Any:
    """Copy ``output``, since a neck or a head may change it in place."""
    return tree_map_only(Tensor, Tensor.clone, output)


def record_output(module: nn.Module, args: tuple, output: Any) -> None:
    """Forward hook for the source of a :class:`SharedModule`."""
    if module in (outputs := _outputs.get() or {}):
        outputs[module] = _clone_output(output)


class SharedModule(nn.Module):
    """Proxy of a frozen module that another detector owns.

    Args:
        owner: The frozen detector.
        name: The name of its module that has the hook :func:`record_output`.
    """

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        # In a tuple, so that its tensors are not saved or moved twice.
        self._source = (owner, name)

    def get_source(self) -> nn.Module:
        """Return the frozen module, which the fast path may have replaced."""
        return getattr(*self._source)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        source = self.get_source()
        if (output := (_outputs.get() or {}).get(source)) is not None:
            return _clone_output(output)
        # Fused kernels, as in prediction, if the fast path has converted it.
        with torch.no_grad(), use_prediction_weights(source):
            return source(*args, **kwargs)
