"""Which classes each step adds, and which images and labels it trains on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ..utils.errors import InputError, check_keys, format_names, suggest_name

Steps = str | int | Sequence[int] | Sequence[Sequence[str]]
_STEP_PATTERN = re.compile(r'([1-9]\d*)\s*(?:[x×*]\s*([1-9]\d*))?')


class _Protocol(NamedTuple):
    # Takes a step, and the steps of the image's classes.
    selects_image: Callable[[int, set[int]], bool]
    labels_old_classes: bool
    needs_objects: bool = True


PROTOCOLS = {
    'disjoint': _Protocol(lambda step, steps: min(steps) == step, False),
    'disjoint-latest': _Protocol(
        lambda step, steps: max(steps) == step, False
    ),
    'sequential': _Protocol(lambda step, steps: max(steps) == step, True),
    'overlapped': _Protocol(lambda step, steps: step in steps, False),
    'cumulative': _Protocol(lambda step, steps: min(steps) <= step, True),
    'all': _Protocol(lambda step, steps: True, True, needs_objects=False),
}


def normalize_name(name: str) -> str:
    """Return ``name`` with single spaces, in Unicode NFC form."""
    return unicodedata.normalize('NFC', ' '.join(name.split()))


class Scenario:
    """An ordered list of steps, each a list of class names, and a protocol.

    Args:
        steps: How many classes each step adds, as ``'15+5'``, ``'10+2x5'``
            (ten classes, then five steps of two) or ``[15, 5]``. Or the names
            themselves, ``[['cat', 'dog'], ['cow']]``, without ``classes``.
        classes: Every class, in the order in which they are learned.
        protocol: A key of :data:`PROTOCOLS`.

    Example:
        >>> scenario = Scenario('2+1', ['cat', 'dog', 'cow'])
        >>> scenario.old_classes(1), scenario.new_classes(1)
        (('cat', 'dog'), ('cow',))
    """

    def __init__(
        self,
        steps: Steps,
        classes: Sequence[str] | None = None,
        protocol: str = 'disjoint',
    ) -> None:
        if protocol not in PROTOCOLS:
            raise InputError(
                f'Unknown protocol {protocol!r}. '
                f'{suggest_name(str(protocol), PROTOCOLS)}'
            )
        self.protocol = protocol
        # Under 'all', a last step may add images and no class.
        empty: tuple[tuple[str, ...], ...] = ()
        if protocol == 'all' and isinstance(steps, list) and steps[-1:] == [0]:
            steps, empty = steps[:-1], ((),)
        self.steps = _group_classes(steps, classes) + empty
        self.classes = sum(self.steps, ())
        if repeated := [x for x, n in Counter(self.classes).items() if n > 1]:
            raise InputError(
                f'The scenario repeats the class {format_names(repeated)}.'
            )
        self._class_steps = {
            name: i for i, names in enumerate(self.steps) for name in names
        }

    @classmethod
    def build(cls, cfg: 'Scenario | Mapping[str, Any]') -> 'Scenario':
        """Build a scenario from ``cfg``, a dict of its arguments."""
        if isinstance(cfg, Scenario):
            return cfg
        if not isinstance(cfg, Mapping) or 'steps' not in cfg:
            raise InputError(
                "A scenario is a dict such as dict(classes=[...], steps='15+5'"
                f", protocol='disjoint'), but got {cfg!r}."
            )
        check_keys(cfg, ('steps', 'classes', 'protocol'), 'the scenario')
        return cls(**cfg)

    def to_dict(self) -> dict[str, Any]:
        """Return plain values that :meth:`build` accepts."""
        return dict(
            classes=list(self.classes),
            steps=[len(names) for names in self.steps],
            protocol=self.protocol,
        )

    def __len__(self) -> int:
        return len(self.steps)

    def check_step(self, step: int) -> int:
        """Return ``step`` if the scenario has it."""
        if type(step) is not int or not 0 <= step < len(self):
            raise InputError(
                f'There is no step {step!r}: the scenario has '
                f'steps 0 to {len(self) - 1}.'
            )
        return step

    def new_classes(self, step: int) -> tuple[str, ...]:
        """Return the classes that ``step`` adds."""
        return self.steps[self.check_step(step)]

    def old_classes(self, step: int) -> tuple[str, ...]:
        """Return the classes of the steps before ``step``."""
        return sum(self.steps[: self.check_step(step)], ())

    def seen_classes(self, step: int) -> tuple[str, ...]:
        """Return the classes up to and including ``step``, in label order."""
        return self.old_classes(step) + self.new_classes(step)

    def get_labelled_classes(self, step: int) -> tuple[str, ...]:
        """Return the classes whose labels ``step`` may train on."""
        if PROTOCOLS[self.protocol].labels_old_classes:
            return self.seen_classes(step)
        return self.new_classes(step)

    def selects_image(self, step: int, names: Iterable[str]) -> bool:
        """Return whether ``step`` trains on an image.

        ``names`` are the classes of its non-difficult objects.
        """
        steps = {self._class_steps[x] for x in names if x in self._class_steps}
        protocol = PROTOCOLS[self.protocol]
        if protocol.needs_objects and not steps:
            return False
        return protocol.selects_image(step, steps)


def _group_classes(
    steps: Any, classes: Sequence[str] | None
) -> tuple[tuple[str, ...], ...]:
    """Convert any form of ``steps`` to one tuple of names per step."""
    items = steps if isinstance(steps, list | tuple) else ()
    if items and all(isinstance(names, list | tuple) for names in items):
        if classes is not None:
            raise InputError(
                'When `steps` names the classes, leave out '
                '`classes` or set it to None.'
            )
        classes = [name for names in steps for name in names]
        steps = [len(names) for names in steps]
    if not isinstance(classes, list | tuple):
        raise InputError(
            'The scenario needs `classes`, a list of names, but '
            f'got {classes!r}.'
        )
    for name in classes:
        if not isinstance(name, str) or not name.strip():
            raise InputError(
                f'A class name must be a non-empty string, but got {name!r}.'
            )
    names = tuple(map(normalize_name, classes))
    ends = list(accumulate(_parse_step_sizes(steps, names)))
    return tuple(names[a:b] for a, b in zip([0, *ends], ends))


def _parse_step_sizes(steps: Any, classes: Sequence[str]) -> list[int]:
    """Return the step sizes, which must sum to ``len(classes)``."""
    parts = steps if isinstance(steps, list | tuple) else str(steps).split('+')
    runs = []
    for part in parts:
        if not (match := _STEP_PATTERN.fullmatch(str(part).strip())):
            raise InputError(
                f'Cannot read the steps {steps!r}. Give the number of classes '
                "that each step adds, at least 1, as in '15+5' or '10+2x5'."
            )
        runs.append((int(match[1]), int(match[2] or 1)))
    total = sum(size * times for size, times in runs)
    if total != len(classes) or not total:
        raise InputError(
            f'The steps {steps!r} add up to {total} classes, but there are '
            f'{len(classes)}: {format_names(classes, 25)}.'
        )
    return [size for size, times in runs for _ in range(times)]
