"""Smaller updates for a step whose images cannot hold the old classes."""

from itertools import islice

import torch
from mmdet.registry import MODELS

from .class_counts import NUM_COUNTED_IMAGES, RARE_CLASS_THR, count_old_classes
from .inputs import StepData
from .restoration import RestoreOldRowsTerm
from .student_teacher import StudentTeacherPair
from .synthesis import encode_batch

_MIN_IMAGES = 400  # from which updates have their full size
_MIN_SCALE = 0.1


@MODELS.register_module()
class SmallStepTerm(RestoreOldRowsTerm):
    """Restrains a step with few images, if most old classes are rare in them.

    Distillation holds the network only near its inputs, and few images leave
    most of it free to drift. So the old rows and the batch-norm statistics are
    frozen, and the shared weights' updates are scaled by (images / 400)², but
    at least by 0.1. The new rows train as usual.

    Attributes:
        scale: That factor, which is 1 if the term does nothing.
    """

    needs_teacher = True
    scale = 1.0

    def preview(self, pair: StudentTeacherPair, data: StepData) -> None:
        # A tree's rows are nodes, in another order than the classes.
        has_tree = getattr(pair.adapter.head, 'class_tree', None)
        if has_tree or not 0 < data.num_images < _MIN_IMAGES:
            return
        batches = (
            encode_batch(pair.teacher, *batch, pair.precision)
            for batch in islice(data.batches(1, None), NUM_COUNTED_IMAGES)
        )
        is_rare = count_old_classes(pair, batches).frequency < RARE_CLASS_THR
        if is_rare.float().mean() <= 0.5:
            return
        self.scale = max((data.num_images / _MIN_IMAGES) ** 2, _MIN_SCALE)
        self.freezes_batch_norm = True
        class_rows = pair.adapter.class_rows()
        self.weights = [
            (weight, weight.detach().clone())
            for key, weight in pair.adapter.model.named_parameters()
            if weight.requires_grad and key not in class_rows
        ]

    @torch.no_grad()
    def after_update(self) -> None:
        if self.scale == 1:
            return
        super().after_update()
        for weight, previous in self.weights:
            weight.copy_(previous.lerp_(weight, self.scale))
