"""Terms that hold weights fixed, instead of adding a loss."""

from collections.abc import Sequence

from mmdet.registry import MODELS
from torch import Tensor

from ..adapters import HeadAdapter
from .inputs import TermInputs
from .term import Term


@MODELS.register_module()
class RestoreOldRowsTerm(Term):
    """SID's reset of the old classes' output rows after every update.

    Zeroing their gradients is insufficient, since weight decay changes them.
    """

    needs_teacher = False

    def __init__(self) -> None:  # rejects `weight`, which would have no effect
        super().__init__()

    def start(
        self,
        adapter: HeadAdapter,
        old_classes: Sequence[str],
        new_classes: Sequence[str],
        state: dict | None,
    ) -> None:
        weights = adapter.model.state_dict()  # shares the model's memory
        self.rows = [
            rows.view_by_class(weights[key])[:, : len(old_classes)]
            for key, rows in adapter.class_rows().items()
        ]
        self.saved = [rows.clone() for rows in self.rows]

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        return {}

    def after_update(self) -> None:
        for rows, saved in zip(self.rows, self.saved):
            rows.copy_(saved)


@MODELS.register_module()
class FreezeOldOutputsTerm(RestoreOldRowsTerm):
    """Freezes the old classes' rows and every batch norm's statistics.

    Either would otherwise shift the scores of classes that the step lacks.
    """

    freezes_batch_norm = True
