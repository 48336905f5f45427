"""Verification of detections by their similarity to training objects.

ONNX export traces prediction, so it may not branch on the detections.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torchvision.ops import box_iou, nms

from ...utils.precision import autocast, disable_autocast
from .calibration import (
    compute_neighbor_similarity,
    fit_classifier,
    fit_threshold,
)
from .crops import crop_boxes

_CROPS_PER_BATCH = 32
_SAME_CROP_IOU = 0.7
# The factor on the score of a detection that is too weak to be embedded.
_UNVERIFIED_FACTOR = 0.1


@MODELS.register_module()
class NearestNeighborVerifier(nn.Module):
    """Rejects detections that are unlike the training objects of their class.

    A crop's similarity to a class is its mean cosine to the three nearest
    stored embeddings. Its score is multiplied by
    ``sigmoid((similarity - threshold) / temperature)``. The threshold rises to
    the crop's similarity to the class's negatives, or to an earlier step's
    class. Among the classes of one step, a linear classifier on the embedding
    lowers the score of a label that it finds less likely than another.

    Args:
        encoder: The encoder's config; a ``DINOv2Encoder`` by default.
        min_score: Detections below this score are not embedded.
        max_crops: The most crops to embed in one image.

    Attributes:
        embeddings: (N, C) embeddings of training objects and hard negatives.
        labels: (N,) the class that each belongs to, or was mistaken for.
        is_negative: (N,) which of the two.
        calibration: (K, 5) rows of a label, its threshold and temperature, the
            first label of its step, and whether it excludes earlier classes.
        classifier: (K, C + 1) weights and biases, in the same order.
        output_labels: The composite's class for each label here, which is an
            output index. An earlier label of the same class, or of none (-1),
            does not raise the threshold.
    """

    embeddings: Tensor
    labels: Tensor
    is_negative: Tensor
    calibration: Tensor
    classifier: Tensor

    def __init__(
        self,
        encoder: Mapping | None = None,
        min_score: float = 0.1,
        max_crops: int = 300,
    ) -> None:
        super().__init__()
        self.encoder = MODELS.build(
            {'type': 'DINOv2Encoder', **(encoder or {})}
        )
        self.min_score = min_score
        self.max_crops = max_crops
        self.precision = 'auto'  # of the encoder; `speed_up` sets it
        self.output_labels: Sequence[int] | None = None
        self.register_buffer('embeddings', torch.zeros(0))
        self.register_buffer('labels', torch.zeros(0, dtype=torch.long))
        self.register_buffer('is_negative', torch.zeros(0, dtype=torch.bool))
        self.register_buffer('calibration', torch.zeros(0, 5))
        self.register_buffer('classifier', torch.zeros(0))

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            if (stored := state_dict.get(prefix + name)) is not None:
                setattr(self, name, buffer.new_empty(stored.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _append(self, **rows: Tensor) -> None:
        for name, tensor in rows.items():
            buffer = getattr(self, name)
            setattr(self, name, torch.cat([buffer, tensor.to(buffer)]))

    def _find_rows(self, labels: Tensor) -> Tensor:
        """Return the row of ``calibration`` for each of (N,) stored labels."""
        return (labels[:, None] > self.calibration[:-1, 0].long()).sum(dim=1)

    @torch.no_grad()
    def embed_boxes(self, image: Tensor, bboxes: Tensor) -> Tensor:
        """Embed (N, 4) boxes, N > 0, of a (3, H, W) RGB image in [0, 255]."""
        embeddings = []
        is_traced = torch.jit.is_tracing()  # would fix the number of batches
        for batch in [bboxes] if is_traced else bboxes.split(_CROPS_PER_BATCH):
            crops = crop_boxes(image, batch, self.encoder.crop_size)
            with autocast(self.precision, image.device):
                embeddings.append(self.encoder(crops))
        return torch.cat(embeddings)

    def add_classes(
        self,
        embeddings: Tensor,
        labels: Tensor,
        image_indices: Tensor,
        exclusive: bool = True,
    ) -> None:
        """Store and calibrate the classes of one step.

        Args:
            embeddings: (N, C) embeddings of their training objects.
            labels: (N,) labels that are not stored yet.
            image_indices: (N,) the image of each object.
            exclusive: Whether their objects cannot also be of earlier classes.
        """
        added, targets = labels.unique(return_inverse=True)
        rows = [
            [
                label,
                *fit_threshold(embeddings[mask], image_indices[mask]),
                added[0],
                exclusive,
            ]
            for label in added
            for mask in [labels == label]
        ]
        self._append(
            embeddings=embeddings,
            labels=labels,
            is_negative=torch.zeros_like(labels),
            calibration=torch.tensor(rows, dtype=torch.float32),
            classifier=fit_classifier(embeddings, targets),
        )

    def add_negatives(self, embeddings: Tensor, labels: Tensor) -> None:
        """Store (N, C) embeddings of false positives with (N,) ``labels``."""
        self._append(
            embeddings=embeddings,
            labels=labels,
            is_negative=torch.ones_like(labels),
        )

    def _find_competitors(self) -> Tensor:
        """Return (K, K): whether a column's class raises a row's threshold."""
        labels, _, _, step_starts, exclusive = self.calibration.unbind(dim=1)
        competes = (exclusive[:, None] > 0) & (labels < step_starts[:, None])
        if not self.output_labels:
            return competes
        classes = self.labels.new_tensor(self.output_labels)[labels.long()]
        return competes & (classes != -1) & (classes != classes[:, None])

    def compute_confidence(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return how likely (N, C) ``embeddings`` are of their ``labels``."""
        if not len(self.calibration):
            return embeddings.new_ones(len(labels))
        rows = self._find_rows(labels)
        cosines = embeddings @ self.embeddings.T
        is_own = labels[:, None] == self.labels
        own, bound = (
            compute_neighbor_similarity(cosines.where(is_own & x, torch.nan))
            for x in (~self.is_negative, self.is_negative)
        )
        bound = bound.maximum(self.calibration[:, 1][rows])
        competes = self._find_competitors()
        for column in competes.any(dim=0).nonzero()[:, 0].tolist():
            is_object = self.labels == self.calibration[column, 0].long()
            (objects,) = (is_object & ~self.is_negative).nonzero(as_tuple=True)
            other = compute_neighbor_similarity(cosines[:, objects])
            bound = bound.maximum(other).where(
                competes[:, column][rows], bound
            )
        confidence = ((own - bound) / self.calibration[:, 2][rows]).sigmoid()
        return confidence.where(self.has_classes(labels), 1.0)

    def compare_classes(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return a factor on each score, below 1 if another class is likelier.

        Args:
            embeddings: (N, C) of N > 0 detections.
            labels: (N,) stored labels, each compared with those of its step.
        """
        logits = F.linear(
            embeddings, self.classifier[:, :-1], self.classifier[:, -1]
        )
        rows, steps = self._find_rows(labels), self.calibration[:, 3]
        is_same_step = steps == steps[rows][:, None]
        best = logits.where(is_same_step, -torch.inf).amax(dim=1)
        # The square root of the odds, since the branch has evidence too.
        return ((logits.gather(1, rows[:, None])[:, 0] - best) / 2).exp()

    def embed_candidates(
        self, image: Tensor, instances: InstanceData
    ) -> tuple[Tensor, Tensor]:
        """Embed the confident detections, once for boxes that nearly coincide.

        Args:
            image: (3, H, W) RGB in [0, 255].
            instances: ``bboxes`` in its pixels, ``scores`` and ``labels``.

        Returns:
            The (M,) indices of the embedded detections, and (M, C) embeddings.
        """
        bboxes, scores = instances.bboxes, instances.scores
        is_candidate = (scores >= self.min_score) & self.has_classes(
            instances.labels
        )
        (indices,) = is_candidate.nonzero(as_tuple=True)
        if self._can_skip(indices):
            return indices, self.embeddings[:0]
        bboxes, scores = bboxes[indices], scores[indices]
        steps = self.calibration[:, 3][
            self._find_rows(instances.labels[indices])
        ]
        # Earlier steps come first, so that a later one never changes them.
        order = scores.argsort(descending=True, stable=True)
        order = order[steps[order].argsort(stable=True)]
        priorities = -torch.arange(order.size(0), device=order.device).double()
        keep = order[nms(bboxes[order].double(), priorities, _SAME_CROP_IOU)]
        keep = keep[: self.max_crops]
        crops = bboxes[keep]
        ious = box_iou(bboxes, crops) * (steps[:, None] >= steps[keep])
        # A maximum needs a column, also when there is no crop.
        ious, nearest = F.pad(ious, (0, 1)).max(dim=1)
        has_crop = ious >= _SAME_CROP_IOU
        embeddings = self.embed_boxes(image, crops)
        return indices[has_crop], embeddings[nearest[has_crop]]

    def _can_skip(self, indices: Tensor) -> bool:
        """Return whether nothing is embedded, for any image if traced."""
        return not len(self.calibration if torch.jit.is_tracing() else indices)

    def has_classes(self, labels: Tensor) -> Tensor:
        """Return whether each of (N,) ``labels`` has stored objects."""
        return (labels[:, None] == self.calibration[:, 0].long()).any(dim=1)

    def forward(
        self, image: Tensor, instances: InstanceData
    ) -> tuple[Tensor, Tensor]:
        """Return the (N,) new scores and confidences of N detections.

        The arguments are those of :meth:`embed_candidates`. The confidence is
        1 for a class without stored objects.
        """
        labels, scores = instances.labels, instances.scores.clone()
        confidence = torch.where(
            self.has_classes(labels), _UNVERIFIED_FACTOR, 1.0
        )
        indices, embeddings = self.embed_candidates(image, instances)
        if self._can_skip(indices):
            return scores * confidence, confidence
        with disable_autocast(image.device):
            confidence[indices] = self.compute_confidence(
                embeddings, labels[indices]
            )
            scores[indices] *= self.compare_classes(
                embeddings, labels[indices]
            )
        return scores * confidence, confidence
