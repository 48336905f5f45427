"""The config of a ``FrozenBranchDetector``, and of its training."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ..models.adapters import get_adapter_class, has_adapter
from ..models.detector_config import set_num_classes
from ..models.detectors.branch import SHARED_PARTS
from ..structures.label_maps import count_labels, resolve_label_maps
from ..utils.config_dicts import get_type_name
from ..utils.errors import InputError, check_keys, suggest_name

COMPOSITE_TYPE = 'FrozenBranchDetector'
VERIFIER_OPTION = '--verifier or continual.method.branch.verifier.checkpoint'
_COMPOSITE_KEYS = (
    'detector_type', 'num_base_classes', 'base_labels', 'branches', 'verifier',
)  # fmt: skip
# They expect a single head, or copy the model before its parts are shared.
_INCOMPATIBLE_HOOKS = ('EMAHook', 'NumClassCheckHook', 'YOLOXModeSwitchHook')


class BranchOptions(NamedTuple):
    """The keys of a method's ``branch``.

    Attributes:
        shared: The last part of the frozen detector that a branch shares:
            ``'neck'``, ``'backbone'``, ``'none'``, or ``'auto'``.
        keep_old_labels: Whether a verified object keeps its old label too.
        verifier: The verifier's config, with its encoder's ``checkpoint``.
    """

    shared: str = 'auto'
    keep_old_labels: bool = False
    verifier: dict | None = None


def parse_branch_options(options: Mapping) -> BranchOptions:
    """Validate ``options``, the ``branch`` dict of a method."""
    check_keys(options, BranchOptions._fields, "a method's `branch`")
    parsed = BranchOptions(**options)
    if parsed.shared not in (choices := ('auto', *SHARED_PARTS)):
        raise InputError(
            f'Unknown `shared` value {parsed.shared!r}. '
            f'{suggest_name(str(parsed.shared), choices)}'
        )
    if parsed.verifier is not None and not parsed.verifier.get('checkpoint'):
        raise InputError(
            "The verifier needs its encoder's weights as `checkpoint`."
        )
    return parsed


def is_composite(model_cfg: Mapping) -> bool:
    """Return whether ``model_cfg`` describes a ``FrozenBranchDetector``."""
    return get_type_name(model_cfg) == COMPOSITE_TYPE


def check_plain_detector(model_cfg: Mapping, method_name: str) -> None:
    """Raise if ``model_cfg`` is a composite, naming ``method_name``."""
    if is_composite(model_cfg):
        raise InputError(
            f'The model has branches, which the method {method_name!r} cannot '
            'train. Use the method branch, or start from the original model.'
        )


def remove_incompatible_hooks(cfg: Mapping) -> list[dict]:
    """Return the ``custom_hooks`` of ``cfg`` that work with a composite."""
    return [
        hook
        for hook in cfg.get('custom_hooks') or ()
        if get_type_name(hook) not in _INCOMPATIBLE_HOOKS
    ]


def get_class_tree(model_cfg: Mapping) -> Mapping | None:
    """Return the config of the head's class hierarchy, if it has one."""
    if is_composite(model_cfg) or not has_adapter(model_cfg):
        return None
    return get_adapter_class(model_cfg).get_tree(model_cfg)


def build_composite_config(
    model_cfg: dict, steps: Sequence[Sequence[str]], options: BranchOptions
) -> dict:
    """Return the config of a detector with a branch for each later step.

    Args:
        model_cfg: The frozen detector, or a composite of the first steps.
        steps: The class names of each step so far.
        options: The options of the branches that ``model_cfg`` lacks.
    """
    if get_class_tree(model_cfg):
        raise InputError(
            'The method `branch` does not support a head with a tree of '
            'classes. Use the method auto.'
        )
    model_cfg = wrap_detector_config(model_cfg, len(steps[0]))
    for end in accumulate(map(len, steps)):
        if (count := end - count_labels(model_cfg)) > 0:
            model_cfg = append_branch(model_cfg, options, num_classes=count)
    return model_cfg


def wrap_detector_config(model_cfg: dict, num_classes: int) -> dict:
    """Return a composite ``model_cfg``, or a plain one with no branches.

    Args:
        model_cfg: A detector's config.
        num_classes: Its number of classes, which a composite has already.
    """
    if is_composite(model_cfg):
        return model_cfg
    set_num_classes(model_cfg, num_classes)
    return dict(
        model_cfg,
        type=COMPOSITE_TYPE,
        detector_type=model_cfg['type'],
        num_base_classes=num_classes,
        branches=[],
    )


def unwrap_detector_config(model_cfg: Mapping) -> dict:
    """Return the config of the composite ``model_cfg``'s frozen detector."""
    plain = {k: x for k, x in model_cfg.items() if k not in _COMPOSITE_KEYS}
    return dict(plain, type=model_cfg['detector_type'])


def get_added_labels(model_cfg: Mapping) -> list[int]:
    """Return the labels of ``model_cfg`` that only its branches give."""
    if not is_composite(model_cfg):
        return []
    base = resolve_label_maps(model_cfg)[0]
    return [x for x in range(count_labels(model_cfg)) if x not in base]


def append_branch(
    model_cfg: dict, options: BranchOptions, **branch: Any
) -> dict:
    """Return the composite ``model_cfg`` with one more branch.

    Args:
        model_cfg: The config of a ``FrozenBranchDetector``.
        options: The method's branch options.
        **branch: ``num_classes``, and any ``labels`` and ``supersedes``.
    """
    keep_old_labels = options.keep_old_labels or options.verifier is None
    verifier = {
        **(model_cfg.get('verifier') or {}),
        **(options.verifier or {}),
    }
    verifier.pop('checkpoint', None)
    branch['keep_old_labels'] = keep_old_labels
    return dict(
        model_cfg,
        branches=[*model_cfg['branches'], branch],
        verifier=verifier or None,
    )
