"""The arguments that loss terms receive."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mmdet.structures import SampleList
from torch import Tensor

from ...annotations import ImageRecord
from ...structures.box_batch import BoxBatch
from ..adapters import HeadAdapter, HeadOutputs


class TermInputs(NamedTuple):
    """The inputs of every term for one batch.

    Attributes:
        adapter: The student's adapter.
        student: The student's outputs.
        teacher: The teacher's outputs, or None if no term needs a teacher.
        truth: The ground-truth boxes, in input pixels.
        ignored: The difficult and crowd boxes.
        old_classes: The teacher's classes, which are the student's first.
        new_classes: The student's remaining classes.
        iteration: The number of completed iterations of the step.
        max_iters: The total number of iterations of the step.
    """

    adapter: HeadAdapter
    student: HeadOutputs
    teacher: HeadOutputs | Any  # never None for a term that needs a teacher
    truth: BoxBatch
    ignored: BoxBatch
    old_classes: tuple[str, ...]
    new_classes: tuple[str, ...]
    iteration: int = 0
    max_iters: int = 1


class StepData(NamedTuple):
    """The step's training data on one rank.

    Attributes:
        batches: Maps a batch size and images (None for the training set) to an
            infinite iterator of augmented, preprocessed batches.
        batch_size: The training batch size.
        num_train_images: The number of training images, including repeats.
        replay_images: The user's ``'unlabelled'`` and ``'old_sample'`` images.
        num_images: The number of distinct training images, on all ranks.
    """

    batches: Callable[
        [int, Sequence[ImageRecord] | None],
        Iterator[tuple[Tensor, SampleList]],
    ]
    batch_size: int
    num_train_images: int
    replay_images: Mapping[str, Sequence[ImageRecord]] = {}
    num_images: int = 0
