"""Terms that penalize differences from the teacher's activations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor

from ...utils.errors import InputError, suggest_name
from .inputs import TermInputs
from .term import Term

_DISTANCES = {'l1': F.l1_loss, 'mse': F.mse_loss}


def _get_levels(maps: Mapping[str, list[Tensor]], name: str) -> list[Tensor]:
    if name not in maps:
        raise InputError(
            f'This head has no {name!r} to distil. {suggest_name(name, maps)}'
        )
    return [x.float() for x in maps[name]]


def _compute_mean_distance(
    student: Mapping, teacher: Mapping, name: str, distance: str = 'mse'
) -> Tensor:
    """Average ``distance`` over all elements of all levels of ``name``."""
    pairs = list(zip(_get_levels(student, name), _get_levels(teacher, name)))
    sums = [_DISTANCES[distance](*pair, reduction='sum') for pair in pairs]
    return torch.stack(sums).sum() / sum(x.numel() for x, _ in pairs)


@MODELS.register_module()
@dataclass(eq=False)
class OutputDistillationTerm(Term):
    """The mean distance from each of the teacher's outputs (Eq. 3).

    Args:
        outputs: The outputs to distil, one loss each: ``'logits'``, of the old
            classes, and the adapter's regression outputs. All by default.
        distance: ``'l1'`` or ``'mse'``.
    """

    outputs: Sequence[str] | None = None
    distance: str = 'l1'

    def __post_init__(self) -> None:
        if self.distance not in _DISTANCES:
            hint = suggest_name(self.distance, _DISTANCES)
            raise InputError(f'Unknown distance {self.distance!r}. {hint}')

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        num_old = len(inputs.old_classes)
        student, teacher = (
            dict(logits=[x[:, :num_old] for x in out.logits], **out.regression)
            for out in (inputs.student, inputs.teacher)
        )
        return {
            f'loss_{name}': _compute_mean_distance(
                student, teacher, name, self.distance
            )
            for name in (student if self.outputs is None else self.outputs)
        }


@MODELS.register_module()
@dataclass(eq=False)
class FeatureDistillationTerm(Term):
    """The mean squared error of the adapter's named ``features``, averaged."""

    features: Sequence[str]

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        student, teacher = inputs.student.features, inputs.teacher.features
        errors = [
            _compute_mean_distance(student, teacher, name)
            for name in self.features
        ]
        return dict(loss_features=torch.stack(errors).mean())


@MODELS.register_module()
@dataclass(eq=False)
class InterRelationTerm(Term):
    """SID's inter-related distillation.

    The distance between two images is the mean squared difference of their
    features. The loss is the squared difference between the student's and the
    teacher's distance, summed over all pairs of ``k`` images.

    Args:
        k: The maximum number of images sampled from the batch.
        feature: The name of the adapter's feature.
    """

    k: int = 2
    feature: str = 'neck'

    def __post_init__(self) -> None:
        if self.k < 2:
            raise InputError(f'`k` must be at least 2, got {self.k}.')

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        indices = torch.randperm(len(inputs.student.metas))[: self.k].tolist()
        student = self._compute_distances(inputs.student.features, indices)
        teacher = self._compute_distances(inputs.teacher.features, indices)
        return dict(loss_relation=(student - teacher).square().sum())

    def _compute_distances(self, maps: Mapping, indices: list[int]) -> Tensor:
        levels = [
            torch.stack([level[i] for i in indices]).flatten(1)
            for level in _get_levels(maps, self.feature)
        ]
        x = torch.cat(levels, dim=1)
        rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
        return (x[rows] - x[columns]).square().mean(dim=1)
