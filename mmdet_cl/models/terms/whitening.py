"""Updates that avoid the directions in which a layer's inputs vary most."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from mmdet.registry import MODELS
from mmengine.dist import all_reduce, broadcast
from torch import Tensor, nn

from ...utils.precision import disable_autocast
from .inputs import StepData, TermInputs
from .student_teacher import StudentTeacherPair
from .term import Term

_NUM_IMAGES = 32
_MAX_ROWS = 2048  # of one layer's input, for one image
_MAX_CHANNELS = 2048  # of a whitened layer; the cost is cubic


def _mix_input_channels(matrix: Tensor, weight: Tensor) -> Tensor:
    """Return (O, I, H, W) ``weight`` times the (I, I) ``matrix``."""
    with disable_autocast(weight.device):
        mixed = (weight.movedim(1, -1) @ matrix).movedim(-1, 1)
    return torch.empty_like(weight).copy_(mixed)


def compute_damping_matrix(moments: Tensor, damping: float) -> Tensor:
    """Return ``V / sqrt(1 + L / (damping * mean(L)))``, for ``V L V^T``.

    Args:
        moments: (C, C) uncentered second moments of a layer's input.
        damping: The eigenvalue, relative to the mean, from which it shrinks.
    """
    values, vectors = torch.linalg.eigh(moments.double())
    values = values.clamp(min=0)
    scale = (damping * values.mean()).clamp(min=1e-30)
    return (vectors * (1 + values / scale).rsqrt()).float()


@MODELS.register_module()
@dataclass(eq=False)
class WhiteningTerm(Term):
    """Makes the optimizer update each convolution in whitened coordinates.

    A few directions hold most of an input's energy, so an update along them
    changes every output, and one along the others changes few. Damping the
    former is a soft projection on the null space of the features.

    Args:
        damping: As for :func:`compute_damping_matrix`.
        gain: The factor on the learning rate in the undamped directions.
    """

    damping: float = 0.03
    gain: float = 1.0

    def preview(self, pair: StudentTeacherPair, data: StepData) -> None:
        batches = islice(data.batches(1, None), _NUM_IMAGES)
        self.layers = []
        for conv, moments in self._measure_moments(pair, batches).items():
            all_reduce(moments)
            matrix = compute_damping_matrix(moments, self.damping).contiguous()
            broadcast(matrix)  # eigenvectors' signs are arbitrary
            conv.weight.register_hook(partial(_mix_input_channels, matrix))
            previous = conv.weight.detach().clone()
            self.layers.append((conv.weight, previous, self.gain * matrix.T))

    def _measure_moments(
        self, pair: StudentTeacherPair, batches: Iterator
    ) -> dict[nn.Conv2d, Tensor]:
        """Measure the teacher, which is the same after resuming."""
        teacher = pair.teacher
        moments: dict[nn.Conv2d, Tensor] = {}

        def accumulate(conv: nn.Conv2d, _: nn.Module, args: tuple) -> None:
            rows = args[0].movedim(1, -1).flatten(0, 2).float()
            indices = torch.randperm(len(rows), device=rows.device)
            sample = rows[indices[:_MAX_ROWS]]
            product = sample.T @ sample * (len(rows) / len(sample))
            moments[conv] = moments.get(conv, 0) + product

        with ExitStack() as stack, torch.no_grad():
            for name, conv in pair.adapter.model.named_modules():
                if (
                    isinstance(conv, nn.Conv2d)
                    and conv.weight.requires_grad
                    and conv.groups == 1
                    and conv.in_channels <= _MAX_CHANNELS
                ):
                    layer = teacher.model.get_submodule(name)
                    hook = partial(accumulate, conv)
                    stack.enter_context(layer.register_forward_pre_hook(hook))
            for images, samples in batches:
                metas = [sample.metainfo for sample in samples]
                teacher.adapter.forward(
                    teacher.model.extract_feat(images), metas
                )
        # Layers that share a weight must transform it only once.
        return dict({x.weight: (x, y) for x, y in moments.items()}.values())

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        return {}

    @torch.no_grad()
    def after_update(self) -> None:
        for weight, previous, matrix in self.layers:
            previous += _mix_input_channels(matrix, weight - previous)
            weight.copy_(previous)
