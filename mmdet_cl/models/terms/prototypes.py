"""SDR's feature-space regularization, adapted from segmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.dist import all_reduce
from torch import Tensor

from ...utils.errors import InputError
from ..adapters import HeadAdapter
from .inputs import TermInputs
from .term import Term


def _average_by_class(values: Tensor, one_hot: Tensor) -> tuple[Tensor, ...]:
    """Return (K, D) means of (N, D) ``values``, and a (K,) presence mask."""
    counts = one_hot.sum(dim=0)
    return one_hot.T @ values / counts.clamp(min=1)[:, None], counts > 0


def _average_masked(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _label_cells(scores: Tensor, threshold: float) -> Tensor:
    """Return each cell's 1-based top class, or 0 below ``threshold``."""
    max_scores, labels = scores.max(dim=1)
    return ((labels + 1) * (max_scores >= threshold)).flatten()


def _compute_repulsion(means: Tensor, present: Tensor) -> Tensor:
    pairs = (present[:, None] & present).triu(diagonal=1)
    squared = (means[:, None] - means).square().sum(dim=2)
    return _average_masked(squared.clamp(min=1e-12).rsqrt(), pairs)


@MODELS.register_module()
@dataclass(eq=False)
class PrototypeTerm(Term):
    """Prototype matching, attraction, repulsion and sparsity.

    A prototype is the running mean of the neck's finest map over a class's
    cells. Checkpoints store prototypes by term name, so a method uses the same
    name in ``base_terms`` and ``terms``. The background prototype is fixed
    after step 0, since the background then contains old objects.

    Args:
        label_thr: The minimum ground-truth heatmap value of a class's cells.
        teacher_thr: The minimum teacher score for pseudo-labelling a cell.
        gather_only: Whether to update prototypes without a loss, as in step 0.
    """

    label_thr: float = 0.5
    teacher_thr: float = 0.3
    gather_only: bool = False

    def __post_init__(self) -> None:
        self.needs_teacher = not self.gather_only

    def start(
        self,
        adapter: HeadAdapter,
        old_classes: Sequence[str],
        new_classes: Sequence[str],
        state: dict | None,
    ) -> None:
        if not adapter.has_maps:
            raise InputError('SDR needs a dense head.')
        if old_classes and not state:
            raise InputError(
                'The previous checkpoint has no prototypes. SDR accumulates '
                'them in every step, so train earlier steps with SDR too.'
            )
        # Row 0 is the background. The width is known at the first batch.
        self.classes = [*old_classes, *new_classes]
        device = next(adapter.model.parameters()).device
        width = state['sums'].size(1) if state else 1
        # float32 would round small increments to zero in a long run.
        self.sums = torch.zeros(
            len(self.classes) + 1, width, dtype=torch.float64, device=device
        )
        self.counts = self.sums.new_zeros(len(self.sums))
        if state:
            rows = [0, *(self.classes.index(n) + 1 for n in state['classes'])]
            self.sums[rows] = state['sums'].to(device)
            self.counts[rows] = state['counts'].to(device)

    def state_dict(self) -> dict:
        return dict(
            classes=self.classes,
            sums=self.sums.cpu(),
            counts=self.counts.cpu(),
        )

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        features = inputs.student.features['neck'][0].float()
        features = features.permute(0, 2, 3, 1).flatten(0, 2)
        heatmap = inputs.adapter.heatmap(
            inputs.student, inputs.truth, len(self.classes)
        )
        labels = _label_cells(heatmap, self.label_thr)
        one_hot = F.one_hot(labels, len(self.sums)).to(features)
        sums = one_hot.T @ F.pad(features.detach(), (0, 1), value=1)
        all_reduce(sums)  # the last column counts the cells
        if inputs.old_classes:
            sums[0] = 0
        self.sums = self.sums + sums[:, :-1]
        self.counts = self.counts + sums[:, -1]
        if not self.needs_teacher:
            return {}

        prototypes = (self.sums / self.counts.clamp(min=1)[:, None]).float()
        logits = inputs.teacher.logits[0]
        # A cell's score is the maximum over its anchors, if there are any.
        scores = logits.reshape(*logits.shape[:2], -1, *logits.shape[-2:])
        pseudo = _label_cells(scores.amax(dim=2).sigmoid(), self.teacher_thr)
        old = slice(1, len(inputs.old_classes) + 1)
        merged = torch.where(labels > 0, labels, pseudo)
        old_means, old_present = _average_by_class(
            features, F.one_hot(merged, len(self.sums))[:, old].to(features)
        )
        errors = (features - prototypes[labels]).square().mean(1, keepdim=True)
        variances, present = _average_by_class(errors, one_hot)
        old_errors = (old_means - prototypes[old]).square().mean(dim=1)
        means, _ = _average_by_class(features, one_hot)
        return dict(
            loss_matching=_average_masked(old_errors, old_present),
            loss_attraction=_average_masked(variances[:, 0], present),
            loss_repulsion=_compute_repulsion(means, present),
            loss_sparsity=self._compute_sparsity(features, labels),
        )

    def _compute_sparsity(self, features: Tensor, labels: Tensor) -> Tensor:
        features = features.relu()  # the measure requires values >= 0
        maxima = features.new_zeros(len(self.sums)).scatter_reduce(
            0, labels, features.amax(dim=1), 'amax'
        )
        scaled = features / maxima.clamp(min=1e-6)[labels, None]
        total = scaled.sum(dim=1)
        # The ratio is unbounded for a zero vector.
        return _average_masked(
            scaled.exp().sum(dim=1) / total.clamp(min=1e-3), total > 1e-3
        )
