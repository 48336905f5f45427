"""One forward pass of the student and the teacher, for all terms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from mmdet.structures import SampleList
from torch import Tensor

from ...optimization import FrozenStages, set_precision, use_prepared_weights
from ...structures.box_batch import BoxBatch
from ...utils.precision import autocast, check_precision, disable_autocast
from ..adapters import HeadOutputs, build_adapter
from ..teacher import Teacher
from .inputs import TermInputs


def forward_neck(detector: Any, features: list[Tensor]) -> tuple[Tensor, ...]:
    """Return ``detector.extract_feat``, given its backbone's ``features``."""
    levels = tuple(features)
    return detector.neck(levels) if detector.with_neck else levels


class StudentTeacherPair:
    """Runs both networks through their adapters.

    Build it once the student has its weights and its device.

    Args:
        student: The detector that trains.
        old_classes: Its first classes, which are the teacher's.
        new_classes: Its remaining classes.
        teacher: The previous model, if any term needs it.
        precision: The precision of both networks; outputs are float32.
        model_cfg: The student's config, as for ``build_adapter``.
    """

    def __init__(
        self,
        student: Any,
        old_classes: Sequence[str],
        new_classes: Sequence[str],
        teacher: Teacher | None = None,
        precision: str = 'auto',
        model_cfg: dict | None = None,
    ) -> None:
        self.adapter = build_adapter(student, model_cfg)
        self.old_classes = tuple(old_classes)
        self.new_classes = tuple(new_classes)
        self.teacher: Teacher | Any = teacher  # as in TermInputs
        self.precision = self.adapter.precision = check_precision(precision)
        self._weight_cache: dict = {}  # the teacher's and the trunk's weights
        detectors = [student]
        if teacher is not None:
            device = next(student.parameters()).device
            detectors.append(teacher.model.to(device))
            teacher.adapter.precision = precision
        self.trunk: Any = None
        if self.adapter.has_logits:
            self.trunk = FrozenStages.find_shared(*detectors)
        else:  # mmdet's losses and decoding need float32
            for detector in detectors:
                set_precision(detector, precision, in_training=True)

    def build_term_inputs(
        self, images: Tensor, samples: SampleList
    ) -> TermInputs:
        """Run both networks on preprocessed ``images`` with ``samples``."""
        run = self._run_layers if self.adapter.has_logits else self._run_whole
        return TermInputs(
            self.adapter,
            *run(images, samples),
            *BoxBatch.from_samples(samples),
            self.old_classes,
            self.new_classes,
        )

    def _run_whole(
        self, images: Tensor, samples: SampleList
    ) -> tuple[HeadOutputs, Any]:
        """Run the teacher's ``predict``; the student runs in its ``loss``."""
        adapter: Any = self.adapter
        teacher: Any = self.teacher
        if teacher is not None:
            with (
                disable_autocast(images.device),
                use_prepared_weights(self._weight_cache),
            ):
                teacher = teacher.adapter.predict_batch(images, samples)
        return adapter.defer_batch(images, samples, teacher), teacher

    def _run_layers(
        self, images: Tensor, samples: SampleList
    ) -> tuple[HeadOutputs, Any]:
        outputs = {}
        if self.trunk:
            with (
                autocast(self.precision, images.device),
                use_prepared_weights(self._weight_cache),
            ):
                outputs = self.trunk(images)

        def extract_feat(detector: Any) -> Sequence[Tensor]:
            if not self.trunk:
                return detector.extract_feat(images)
            return forward_neck(
                detector, self.trunk.forward_backbone(detector, outputs)
            )

        metas = [sample.metainfo for sample in samples]
        return self._run_heads(extract_feat, metas, images.device)

    def run_necks(
        self, features: list[Tensor], metas: list[dict]
    ) -> tuple[HeadOutputs, HeadOutputs]:
        """Run both necks and heads on backbone ``features`` and ``metas``."""
        extract_feat = partial(forward_neck, features=features)
        return self._run_heads(extract_feat, metas, features[0].device)

    def _run_heads(
        self, extract_feat: Callable, metas: list[dict], device: torch.device
    ) -> tuple[HeadOutputs, Any]:
        with autocast(self.precision, device):
            # The teacher first, so that its activations are freed before the
            # student's are allocated.
            teacher = None
            if self.teacher is not None:
                with use_prepared_weights(self._weight_cache):
                    teacher = self.teacher.adapter.forward(
                        extract_feat(self.teacher.model), metas
                    )
            student = self.adapter.forward_train(
                extract_feat(self.adapter.model), metas, teacher
            )
        return student, teacher
