"""A config's ``continual`` dict, resolved and validated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from ..annotations import ImageRecord
from ..annotations.replay_sources import read_replay_sources
from ..checkpoints import Checkpoint, read_checkpoint
from ..structures.scenario import Scenario
from ..utils.errors import InputError, check_keys, format_names
from ..utils.precision import check_precision
from .method_spec import MethodSpec, resolve_method

DEFAULT_METHOD = 'gt-prime'
_KEYS = (
    'scenario', 'step', 'method', 'previous', 'previous_classes', 'precision',
    'fast_path', 'curve',
)  # fmt: skip


@dataclass(kw_only=True)
class StepContext:
    """The state that a step's hooks share. It reads each file once.

    Attributes:
        scenario: The classes of every step, and this step's protocol.
        step: The index of the step.
        from_previous: Whether the step starts from the previous step's model.
        previous: The path of that model's checkpoint.
        previous_classes: Class names that override those in ``previous``.
        replay_sources: ``unlabelled``, ``old_sample`` and ``rename``, if set.
        precision: ``'auto'``, ``'bfloat16'`` or ``'float32'``.
        fast_path: Whether to use :mod:`mmdet_cl.optimization`.
    """

    scenario: Scenario
    step: int = 0
    from_previous: bool = False
    previous: str | None = None
    previous_classes: Sequence[str] | None = None
    replay_sources: dict = field(default_factory=dict)
    precision: str = 'auto'
    fast_path: bool = True

    def __post_init__(self) -> None:
        self.scenario = Scenario.build(self.scenario)
        self.classes = self.scenario.seen_classes(self.step)
        self.old_classes = self.scenario.old_classes(self.step)
        self.new_classes = self.scenario.new_classes(self.step)
        check_precision(self.precision)
        if not isinstance(self.fast_path, bool):
            raise InputError(
                f'`fast_path` must be True or False, got {self.fast_path!r}.'
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments of an equal ``StepContext``, as built-ins."""
        values = {x.name: getattr(self, x.name) for x in fields(StepContext)}
        return dict(values, scenario=self.scenario.to_dict())

    @cached_property
    def previous_checkpoint(self) -> Checkpoint:
        """Read ``previous``, which must have exactly the old classes."""
        if not self.previous:
            raise InputError(
                f'Step {self.step} needs the checkpoint of step '
                f'{self.step - 1}. Give its path as `continual.previous`.'
            )
        checkpoint = read_checkpoint(self.previous, self.previous_classes)
        actual, expected = checkpoint.classes, self.old_classes
        if sorted(actual) != sorted(expected):
            missing = [x for x in expected if x not in actual]
            extra = [x for x in actual if x not in expected]
            raise InputError(
                f'{self.previous} is not a model of step {self.step - 1}. '
                f'Classes that it lacks: {format_names(missing) or "none"}. '
                'Classes that it should not have: '
                f'{format_names(extra) or "none"}.'
            )
        return checkpoint

    @cached_property
    def replay_images(self) -> dict[str, list[ImageRecord]]:
        """Read the images of each of ``replay_sources``."""
        return read_replay_sources(self.replay_sources, self.old_classes)


@dataclass(kw_only=True)
class StepSpec(StepContext):
    """The parameters that determine the config of one step.

    Attributes:
        method: The method of every step after the first.
        curve: The iterations after which to save a snapshot.
    """

    method: MethodSpec
    curve: Sequence[int] | None = None

    @classmethod
    def from_config(cls, continual: Mapping) -> Self:
        """Resolve a config's ``continual`` dict. It reads no data."""
        check_keys(continual, _KEYS, '`continual`')
        options = dict(continual)
        scenario = Scenario.build(options.pop('scenario', None))
        step = scenario.check_step(options.pop('step', 0))
        method = options.pop('method', DEFAULT_METHOD)
        if not isinstance(method, MethodSpec):
            method = resolve_method(method)
        previous = options.pop('previous', None)
        from_previous = step > 0 and method.start == 'previous'
        if step > 0 and method.start == 'unchanged':
            raise InputError(
                f'The method {method.name!r} trains nothing. Score it with '
                '`mmdet-cl run`.'
            )
        if previous and not from_previous:
            raise InputError(
                f'`continual.previous` is set, but step {step} of '
                f'{method.name!r} starts from no previous model. Did you '
                'forget `continual.step`?'
            )
        if not from_previous:
            options.pop('previous_classes', None)
        if step > 0 and method.protocol:
            scenario = Scenario(scenario.steps, protocol=method.protocol)
        return cls(
            scenario=scenario,
            step=step,
            method=method,
            from_previous=from_previous,
            previous=previous and str(previous),
            replay_sources=method.replay_sources if step > 0 else {},
            **options,
        )
