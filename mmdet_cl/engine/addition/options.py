"""The options of ``add``, which are also the keys of ``continual.add``."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from ...annotations import find_val_source
from ...utils.errors import InputError, check_fraction, check_keys

_PATH_KEYS = (
    'checkpoint', 'data', 'val', 'images', 'val_images', 'unlabelled',
    'old_sample', 'negatives', 'verifier',
)  # fmt: skip


def check_schedule(
    epochs: int | None, batch_size: int | None, lr: float | None
) -> None:
    """Reject ``epochs``, ``batch_size`` or ``lr`` unless positive or None."""
    for key, value in dict(epochs=epochs, batch_size=batch_size).items():
        if value is not None and not (type(value) is int and value > 0):
            raise InputError(f'{key} must be at least 1, got {value!r}.')
    if lr is not None and not 0 < lr < math.inf:
        raise InputError(f'lr must be positive, got {lr}.')


@dataclass
class AddClassesOptions:
    """The inputs and the schedule of ``add``.

    Attributes:
        checkpoint: The weights of the model to add to.
        data: The labels to train on, in any supported format. The command
            ``add`` needs none for ``negatives`` alone.
        val: The labels to test on. By default the val split of a
            ``data.yaml``, or else a fifth of ``data``.
        images: The image directory of ``data``, if it is not found.
        val_images: The image directory of ``val``, likewise.
        unlabelled: A directory of images with old objects, and maybe new ones.
        old_sample: Labelled images of the old classes.
        negatives: A directory of images without the added classes.
        classes: The classes to learn. By default those of ``data`` that are
            new, or else those that were added before, or else all of them.
        verifier: Local DINOv2 weights for ``branch``, instead of a download.
        keep_old_labels: With ``branch``, new objects keep their old labels.
        old_classes: The names of the model's outputs, in order, if the
            checkpoint has none or wrong ones.
        rename: A mapping from class names in the labels to their replacements.
        epochs: By default at least 6, and more for few images.
        batch_size: For each process. By default at most the config's.
        lr: AdamW's learning rate. By default, by the method and the model.
        score_thr: The score at which precision and recall are measured.
        out_dir: The output directory. By default, the config's ``work_dir``.
    """

    checkpoint: str
    data: str | None = None
    val: str | None = None
    images: str | None = None
    val_images: str | None = None
    unlabelled: str | None = None
    old_sample: str | None = None
    negatives: str | None = None
    classes: list[str] | None = None
    verifier: str | None = None
    keep_old_labels: bool = False
    old_classes: list[str] | None = None
    rename: dict[str, str] | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    score_thr: float = 0.3
    out_dir: str | None = None

    def __post_init__(self) -> None:
        vars(self).update(self.get_paths())
        check_schedule(self.epochs, self.batch_size, self.lr)
        check_fraction(self.score_thr, 'score_thr')
        if self.data and not self.val and find_val_source(self.data):
            self.val, self.val_images = (
                self.data,
                self.val_images or self.images,
            )
        if self.val_images and not self.val:
            raise InputError('val_images is set, but val is not.')
        for key in ('old_classes', 'classes'):
            if isinstance(name := getattr(self, key), str):
                setattr(self, key, [name])  # --cfg-options gives no list

    @classmethod
    def from_config(cls, options: Any) -> Self:
        """Validate ``options``, in which None selects the default."""
        if not isinstance(options, Mapping) or not (
            options.get('checkpoint') and options.get('data')
        ):
            raise InputError(
                "`continual.add` is a dict such as dict(checkpoint='old.pth', "
                f"data='new_labels'), but got {options!r}."
            )
        check_keys(options, [x.name for x in fields(cls)], '`continual.add`')
        return cls(**{k: x for k, x in options.items() if x is not None})

    def get_paths(self) -> dict[str, str]:
        """Return the input paths that are set, by their options' names."""
        paths = {key: getattr(self, key) for key in _PATH_KEYS}
        return {k: os.path.expanduser(x) for k, x in paths.items() if x}
