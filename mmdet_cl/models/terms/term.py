"""The base class of the loss terms that make up a method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mmdet.registry import MODELS
from torch import Tensor

from ...utils.errors import InputError, suggest_name, wrap_config_errors
from ...utils.precision import disable_autocast
from ..adapters import HeadAdapter
from .inputs import StepData, TermInputs
from .student_teacher import StudentTeacherPair


@dataclass(eq=False, kw_only=True)
class Term:
    """One part of a method's loss. Register subclasses in ``MODELS``.

    Args:
        weight: The factor of all of the term's losses.
        part_weights: The factors of single losses, by name without ``loss_``.
    """

    weight: float = 1.0
    part_weights: Mapping[str, float] | None = None
    needs_teacher = True
    freezes_batch_norm = False

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        """Return unweighted ``loss_<part>`` and log values for ``inputs``."""
        raise NotImplementedError

    def start(
        self,
        adapter: HeadAdapter,
        old_classes: Sequence[str],
        new_classes: Sequence[str],
        state: dict | None,
    ) -> None:
        """Initialize the term, once the student has its weights.

        Args:
            adapter: The student's adapter.
            old_classes: The student's first classes.
            new_classes: The student's remaining classes.
            state: The :meth:`state_dict` in the resumed checkpoint, or else in
                the previous step's.
        """

    def preview(self, pair: StudentTeacherPair, data: StepData) -> None:
        """Inspect the step's ``data`` with ``pair``, after :meth:`start`.

        The RNG state depends only on the seed, so it is the same on resuming.
        """

    def after_update(self) -> None:
        """Run after each training iteration."""

    def state_dict(self) -> dict:
        """Return the tensors and plain values to save in checkpoints."""
        return {}

    def __call__(self, inputs: TermInputs) -> dict[str, Tensor]:
        values = self.compute(inputs)
        part_weights = self.part_weights or {}
        # The condition by which mmengine selects the values to sum.
        parts = {
            key.removeprefix('loss_'): key for key in values if 'loss' in key
        }
        for part in part_weights.keys() - parts.keys():
            raise InputError(
                f'{type(self).__name__} has no part {part!r} to '
                f'weight. {suggest_name(part, parts)}'
            )
        for part, key in parts.items():
            values[key] = self.weight * part_weights.get(part, 1) * values[key]
        return values


def build_terms(configs: Mapping[str, dict]) -> dict[str, Term]:
    """Build each of ``configs``, under the same names."""
    terms = {}
    for name, cfg in configs.items():
        if 'loss' in name:
            raise InputError(
                f'Rename the term {name!r}: its name contains "loss", so '
                'mmengine would add all its logged values to the loss.'
            )
        with wrap_config_errors(f'Cannot build the term {name!r}'):
            terms[name] = MODELS.build(cfg)
    return terms


def compute_terms(
    terms: Mapping[str, Term], inputs: TermInputs
) -> dict[str, Tensor]:
    """Return the values of ``terms`` for ``inputs``, as ``'<term>.<key>'``."""
    with disable_autocast(inputs.truth.bboxes.device):
        return {
            f'{name}.{key}': value
            for name, term in terms.items()
            for key, value in term(inputs).items()
        }
