"""Prediction on prepared weights, in bfloat16 where the hardware has it."""

import re
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from mmcv.cnn import ConvModule
from mmdet.models.detectors import BaseDetector
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..utils.precision import autocast, check_precision
from .conversion import convert_modules
from .folding import get_prepared_weights, use_prepared_weights

# Hidden layers of two-stage heads that are not ConvModules.
_HIDDEN = re.compile(r'.*\.(rpn_conv|shared_fcs\.\d+)')
# Outside the models, which could otherwise not be copied or pickled.
_caches: WeakKeyDictionary[nn.Module, tuple] = WeakKeyDictionary()
_thread_state = threading.local()


def _fingerprint_weights(model: nn.Module) -> tuple[list, Tensor]:
    """Return values that change with the weights, without reading them all.

    Writing through ``.data`` does not change a tensor's version, so one value
    of each input and output channel is read too.
    """
    tensors = [
        x
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d | _BatchNorm)
        for x in (*layer._parameters.values(), *layer._buffers.values())
        if x is not None and x.dim()
    ]
    values = [
        part
        for x in tensors
        for part in ((x[:, 0, 0, 0], x[0, :, 0, 0]) if x.dim() > 1 else (x,))
    ]
    versions = [
        (x.data_ptr(), x.is_inference() or x._version) for x in tensors
    ]
    return versions, torch.cat(values)


def free_prediction_weights(model: nn.Module) -> None:
    """Free the prepared weights that are cached for ``model``."""
    _caches.pop(model, None)


def use_prediction_weights(model: nn.Module) -> AbstractContextManager:
    """Return :func:`use_prepared_weights` with a valid cache for ``model``.

    With gradients enabled, free that cache instead.
    """
    if torch.is_grad_enabled() or torch.jit.is_tracing():
        free_prediction_weights(model)
        return nullcontext()
    if get_prepared_weights() is not None:  # an enclosing model has checked
        return nullcontext()
    versions, values = _fingerprint_weights(model)
    cache = _caches.get(model)
    if not (cache and cache[0] == versions and torch.equal(cache[1], values)):
        cache = _caches[model] = (versions, values, {})
    return use_prepared_weights(cache[2])


class _ContextHook:
    """A pair of forward hooks that run a module inside a context manager."""

    @classmethod
    def attach(cls, module: nn.Module) -> Any:
        """Return the instance that is attached to ``module``, or a new one."""
        for hook in module._forward_pre_hooks.values():
            if type(hook) is cls:
                return hook
        hook = cls()
        module.register_forward_pre_hook(hook)
        module.register_forward_hook(hook.after_forward, always_call=True)
        return hook

    def __call__(self, module: nn.Module, args: tuple) -> Any:
        # torch skips `after_forward` on KeyboardInterrupt.
        self.close_context()
        self.open_context(use_prediction_weights(module))

    def after_forward(self, module: Any, args: tuple, output: Any) -> Any:
        self.close_context()

    def open_context(self, context: AbstractContextManager) -> None:
        context.__enter__()
        _thread_state.contexts[self] = context

    def close_context(self) -> None:
        """Exit this hook's context, if it is open, and any nested in it."""
        contexts = vars(_thread_state).setdefault('contexts', {})
        while self in contexts:
            # A stale context must not restore its gradient mode.
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                contexts.popitem()[1].__exit__(None, None, None)


class _AutocastHook(_ContextHook):
    precision = 'float32'
    in_training = False
    restores_dtype = True

    def __call__(self, module: nn.Module, args: tuple) -> Any:
        self.close_context()
        if module.training and not self.in_training:
            return None
        x, *others = args
        device = (x if isinstance(x, Tensor) else x[0]).device
        self.open_context(autocast(self.precision, device))
        if isinstance(x, Tensor) and x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        return x, *others

    def after_forward(self, module: Any, args: tuple, output: Any) -> Any:
        self.close_context()
        if self.restores_dtype and (self.in_training or not module.training):
            return _to_float32(output)


def _to_float32(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(map(_to_float32, x))
    return x.float() if getattr(x, 'dtype', None) == torch.bfloat16 else x


def set_precision(
    model: nn.Module, precision: str, in_training: bool = False
) -> None:
    """Run a detector's backbone, neck and hidden layers in ``precision``.

    Output layers, RoIAlign, transformers and decoding stay in float32.

    Args:
        model: A detector, or a wrapper of several.
        precision: ``'auto'``, ``'bfloat16'`` or ``'float32'``.
        in_training: Whether that applies in training mode too, from now on.
    """
    check_precision(precision)
    detector: Any
    for detector in model.modules():
        if 'precision' in vars(detector):  # it applies autocast itself
            detector.precision = precision
        elif isinstance(detector, BaseDetector) and (
            'backbone' in detector._modules
        ):
            for name, layer in detector.named_modules():
                is_hidden = not name.startswith(('backbone.', 'neck.')) and (
                    isinstance(layer, ConvModule) or _HIDDEN.fullmatch(name)
                )
                if is_hidden or name in ('backbone', 'neck'):
                    hook = _AutocastHook.attach(layer)
                    hook.precision = precision
                    hook.in_training |= in_training
                    hook.restores_dtype = (
                        name != 'backbone' or not detector.with_neck
                    )


def speed_up(model: nn.Module, precision: str = 'auto') -> None:
    """Accelerate the prediction of any mmdet detector, in place.

    Its class, its weights and its training are unchanged.

    Args:
        model: A detector, such as a ``DetInferencer``'s ``model``.
        precision: As for :func:`set_precision`.
    """
    convert_modules(model)
    set_precision(model, precision)
    _ContextHook.attach(model)
