"""The options of ``merge``."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...utils.errors import InputError, check_fraction
from ..addition.options import check_schedule


@dataclass
class MergeOptions:
    """The inputs and the schedule of ``merge``.

    Attributes:
        checkpoint: The weights of the composite.
        unlabelled: A directory of images like those that the model will see.
        data: Label files of the added classes, besides those that the config
            points to.
        val: The labels to test on. By default, those of the earlier runs.
        rename: A mapping from class names in the labels to their replacements.
        old_classes: The names of the model's outputs, in order, if the
            checkpoint has wrong ones.
        max_images: The most unlabelled images to use, chosen at random.
        epochs: Each draws the labelled images once, among unlabelled ones.
        batch_size: For each process. By default at most the config's.
        lr: AdamW's learning rate.
        score_thr: The score at which precision and recall are measured.
    """

    checkpoint: str
    unlabelled: str
    data: Sequence[str] = ()
    val: str | None = None
    rename: dict[str, str] | None = None
    old_classes: list[str] | None = None
    max_images: int = 5000
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    score_thr: float = 0.3

    def __post_init__(self) -> None:
        if isinstance(self.data, str | os.PathLike):
            self.data = [self.data]
        self.data = list(map(os.path.expanduser, self.data))
        self.checkpoint = os.path.expanduser(self.checkpoint)
        self.unlabelled = os.path.expanduser(self.unlabelled)
        self.val = self.val and os.path.expanduser(self.val)
        check_schedule(self.epochs, self.batch_size, self.lr)
        check_fraction(self.score_thr, 'score_thr')
        if self.max_images < 2:
            raise InputError(
                f'max_images must be at least 2, got {self.max_images}.'
            )
