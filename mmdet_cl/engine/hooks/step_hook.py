"""The base of the hooks that belong to one step of a scenario."""

from collections.abc import Mapping
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper

from ...config.step_spec import StepContext
from ...models import build_adapter
from ...optimization import set_precision, speed_up


def unwrap_model(model: Any) -> Any:
    """Return the detector inside ``model``, if that is a DDP wrapper."""
    return model.module if is_model_wrapper(model) else model


class StepHook(Hook):
    """A hook with a ``context``.

    Args:
        context: The arguments of a ``StepContext``. ``ContinualRunner``
            replaces it with one shared instance, so that files are read once.
    """

    def __init__(self, context: Mapping) -> None:
        self.context = StepContext(**context)

    def prepare_prediction(self, model: Any) -> None:
        """Make ``model`` score every class, in the step's precision."""
        detector = getattr(model, 'student', model)
        model_cfg = None if detector is model else model.detector_cfg
        build_adapter(detector, model_cfg).enable_all_class_scores()
        precision = getattr(detector, 'precision', self.context.precision)
        prepare = speed_up if self.context.fast_path else set_precision
        prepare(model, precision)
