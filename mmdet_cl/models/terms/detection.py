"""Terms that apply the head's detection loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS
from torch import Tensor

from ...utils.config_dicts import get_type_name
from ...utils.errors import InputError, format_names
from ..adapters import has_adapter
from .gt_prime_assigner import PseudoLabelStatus
from .inputs import TermInputs
from .term import Term


def check_logits_available(
    terms: Mapping[str, Term], model_cfg: Mapping, subject: str
) -> None:
    """Raise if ``terms`` need logits, and ``model_cfg`` has no adapter.

    A term needs them unless its ``needs_logits`` is false. ``subject`` starts
    the message.
    """
    names = [k for k, x in terms.items() if getattr(x, 'needs_logits', True)]
    if names and not has_adapter(model_cfg):
        head = model_cfg.get('roi_head') or model_cfg.get('bbox_head')
        detail = f' with {get_type_name(head)}' if head else ''
        raise InputError(
            f"{subject} needs the head's logits for {format_names(names)}, "
            f'but this {get_type_name(model_cfg)}{detail} has no dedicated '
            'adapter. Use the method branch, gt-prime or finetune, or '
            'register a HeadAdapter.'
        )


@MODELS.register_module()
@dataclass(eq=False)
class DetectionTerm(Term):
    """The head's detection loss on the ground truth.

    Args:
        new_only: Whether to exclude the old classes' outputs (Eq. 4 and 5).
            Otherwise unlabelled old objects are trained as background.
    """

    new_only: bool = False
    needs_teacher = False

    @property
    def needs_logits(self) -> bool:
        return self.new_only

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        first_class = len(inputs.old_classes) if self.new_only else 0
        return inputs.adapter.loss(
            inputs.student, inputs.truth, inputs.ignored, first_class
        )


@MODELS.register_module()
class GTPrimeTerm(Term):
    """The detection loss over all classes, with GT′ as targets (Eq. 6).

    It logs how many of the teacher's confident boxes were ``kept`` and
    ``rejected`` in the batch.

    Args:
        assigner: Config of the assigner; a ``GTPrimeAssigner`` by default.
    """

    needs_logits = False

    def __init__(self, assigner: Mapping | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.assigner = TASK_UTILS.build(
            {'type': 'GTPrimeAssigner', **(assigner or {})}
        )

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        adapter = inputs.adapter
        result = self.assigner.assign(adapter, inputs.teacher, inputs.truth)
        values = adapter.loss(inputs.student, result.boxes, inputs.ignored)
        kept = (result.statuses == PseudoLabelStatus.KEPT).sum().float()
        num_confident = (result.statuses != PseudoLabelStatus.LOW_SCORE).sum()
        return dict(values, kept=kept, rejected=num_confident - kept)
