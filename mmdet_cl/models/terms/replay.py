"""Replay of old classes that are rare in the step's data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from mmdet.registry import MODELS
from mmengine.dist import all_reduce, get_world_size
from torch import Tensor

from ..adapters import flatten_levels
from .class_counts import NUM_COUNTED_IMAGES, RARE_CLASS_THR, count_old_classes
from .inputs import StepData, TermInputs
from .rejection import compute_rejection_loss
from .soft_distillation import SoftDistillationTerm
from .student_teacher import StudentTeacherPair
from .synthesis import (
    FeatureBatch,
    encode_batch,
    freeze_batch_norm,
    synthesize_features,
)
from .term import Term

_IMAGES_PER_RARE_CLASS = 16
_REJECTION_WEIGHT = 4.0
_BATCH_SIZE_DIVISOR = 4  # training images per replayed image
# Synthesis costs several training passes per image, so short steps get fewer.
_TRAIN_IMAGES_PER_CACHED = 8
_MAX_AUGMENTATIONS = 4  # per user image
_MAX_BYTES = 2**30  # per source


@MODELS.register_module()
@dataclass(eq=False)
class ReplayTerm(Term):
    """Distillation on old objects, which are negatives for the new classes.

    Before training, backbone features of the step's objects are optimized into
    objects of the rare old classes. Each iteration runs both necks and heads
    on one batch of them. They are cached in memory and recomputed on resuming.

    Its config also takes ``unlabelled``, ``old_sample`` and ``rename``, whose
    images it receives as ``StepData.replay_images``. ``old_sample`` also gets
    the detection loss, so its images must be fully labelled.

    Args:
        confused_share: The largest share of the exemplars that goes to the
            classes which the teacher takes the new objects for.
    """

    confused_share: float = 0.0

    def preview(self, pair: StudentTeacherPair, data: StepData) -> None:
        self.pair = pair
        batch_size = math.ceil(data.batch_size / _BATCH_SIZE_DIVISOR)
        max_images = data.num_train_images / _TRAIN_IMAGES_PER_CACHED

        def limit_images(batches: Iterator, num_images: int) -> Iterator:
            per_rank = min(num_images / get_world_size(), max_images)
            return islice(batches, math.ceil(per_rank / batch_size))

        sources = {
            name: limit_images(
                self._encode_batches(data.batches(batch_size, images)),
                _MAX_AUGMENTATIONS * len(images),
            )
            for name, images in data.replay_images.items()
        }
        real = self._encode_batches(data.batches(batch_size, None))
        shares = self._compute_class_shares(
            limit_images(real, NUM_COUNTED_IMAGES)
        )
        if shares.any():
            sources['synthesized'] = limit_images(
                self._synthesize_batches(real, shares),
                _IMAGES_PER_RARE_CLASS * int(shares.count_nonzero()),
            )
        self.sources = {k: _cache_batches(x) for k, x in sources.items()}

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        if not self.sources:
            return {}
        # The iteration is the same on all ranks and after resuming.
        source = list(self.sources)[inputs.iteration % len(self.sources)]
        batches = self.sources[source]
        index = int(torch.randint(len(batches), ()))
        features, metas, boxes, ignored = batches[index]
        features = [x.to(boxes.bboxes, non_blocking=True) for x in features]
        adapter = inputs.adapter
        # The running statistics must be those of real images.
        with freeze_batch_norm(adapter.model):
            student, teacher = self.pair.run_necks(features, metas)
            inputs = inputs._replace(student=student, teacher=teacher)
            losses = SoftDistillationTerm(correct=False).compute(inputs)
            if source == 'old_sample':
                detection_losses = adapter.loss(student, boxes, ignored)
                loss = adapter.model.parse_losses(detection_losses)[0]
            else:
                loss = _compute_background_loss(inputs, source == 'unlabelled')
        return dict(losses, loss_classes=loss)

    def _encode_batches(self, batches: Iterator) -> Iterator[FeatureBatch]:
        teacher, precision = self.pair.teacher, self.pair.precision
        return (encode_batch(teacher, x, y, precision) for x, y in batches)

    def _compute_class_shares(self, batches: Iterator[FeatureBatch]) -> Tensor:
        """Return each old class's share of the exemplars, from ``batches``.

        A class with real objects gets none, since they would only degrade it.
        """
        frequency, confusion = count_old_classes(self.pair, batches)
        is_rare = frequency < RARE_CLASS_THR
        shares = is_rare * confusion
        shares *= (self.confused_share / shares.sum().clamp(min=1e-9)).clamp(
            max=1
        )
        return shares + is_rare * (1 - shares.sum()) / is_rare.sum().clamp(
            min=1
        )

    def _synthesize_batches(
        self, batches: Iterator[FeatureBatch], shares: Tensor
    ) -> Iterator[FeatureBatch]:
        """Convert the objects of ``batches`` to old classes, by ``shares``."""
        teacher, precision = self.pair.teacher, self.pair.precision
        classes = shares.nonzero()[:, 0]
        order = classes[torch.randperm(len(classes))]
        shares = shares[order].double()
        deficits = torch.zeros_like(shares)
        for batch in batches:
            labels = torch.empty_like(batch.boxes.labels)
            for index in range(len(labels)):
                deficits += shares
                # Rounded, so that equal shares take turns in ``order``.
                choice = deficits.round(decimals=6).argmax()
                labels[index] = order[choice]
                deficits[choice] -= 1
            yield synthesize_features(teacher, batch, labels, precision)


def _compute_background_loss(inputs: TermInputs, weighted: bool) -> Tensor:
    """Compute the new classes' focal loss, with every location a negative.

    If ``weighted``, the teacher's top score is the weight of each location.
    """
    adapter = inputs.adapter
    if adapter.softmax:  # its distillation already separates the classes
        return inputs.student.logits[0].new_zeros(())
    indices = adapter.get_disjoint_class_indices(len(inputs.old_classes))
    scores = flatten_levels(adapter.get_scores(inputs.student))[:, indices]
    old_scores = flatten_levels(adapter.get_scores(inputs.teacher)).amax(dim=1)
    losses = -(scores.square() * (1 - scores).clamp(min=1e-6).log()).sum(dim=1)
    if weighted:
        losses = losses * old_scores
    loss = 2 * losses.sum() / old_scores.square().sum().clamp(min=1)
    if adapter.classifies_objects_only:
        loss = loss + _REJECTION_WEIGHT * compute_rejection_loss(
            inputs, old_scores
        )
    return loss


def _cache_batches(batches: Iterator[FeatureBatch]) -> list[FeatureBatch]:
    """Cache features as CPU bfloat16 until ``_MAX_BYTES`` is exceeded."""
    cache, free_bytes = [], torch.tensor(_MAX_BYTES)
    for batch in batches:
        features = [x.to('cpu', torch.bfloat16) for x in batch.features]
        cache.append(batch._replace(features=features))
        free_bytes -= sum(x.nbytes for x in features)
        # All ranks stop together, since a head's loss may synchronize them.
        all_reduce(free_bytes, 'min')
        if free_bytes < 0:
            break
    return cache
