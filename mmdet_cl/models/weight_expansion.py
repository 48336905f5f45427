"""Expansion of the previous step's weights to the current classes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ..utils.errors import InputError, format_names
from .adapters import ClassRows, HeadAdapter
from .roi_heads import ACTIVE_KEY


def expand_class_weights(
    adapter: HeadAdapter,
    classes: Sequence[str],
    weights: Mapping[str, Tensor],
    old_classes: Sequence[str],
    source: str = 'The previous model',
    fresh: bool = False,
) -> int:
    """Load ``weights`` into a model with the same or more classes.

    Old rows are matched by class name. New classes use the reserved nodes in
    order, and otherwise start with a low score. Any other mismatch raises
    ``InputError`` before the model is modified.

    Args:
        adapter: The adapter of the model to load into.
        classes: That model's classes, in output order.
        weights: The previous model's state dict.
        old_classes: The previous model's classes, in output order.
        source: The name of the previous model in error messages.
        fresh: Whether the class layers keep their initial weights.

    Returns:
        The number of reserved nodes in the previous model.
    """
    if missing := [name for name in old_classes if name not in classes]:
        raise InputError(
            f'{source} has classes not in this step: {format_names(missing)}.'
        )
    current = adapter.model.state_dict()
    has_reserved = any(key.endswith(ACTIVE_KEY) for key in weights)
    layout_keys = (ACTIVE_KEY, *adapter.layout_keys)
    expanded = {
        k: x for k, x in weights.items() if not k.endswith(layout_keys)
    }
    expanded |= {k: x for k, x in current.items() if k.endswith(layout_keys)}
    if expanded.keys() != current.keys():
        expanded = _rename_legacy_keys(adapter.model, expanded)
    mismatch = f'{source} has a different architecture:'
    if keys := [key for key in current if key not in expanded]:
        raise InputError(f'{mismatch} missing keys {format_names(keys, 3)}.')
    if keys := [key for key in expanded if key not in current]:
        raise InputError(
            f'{mismatch} unexpected keys {format_names(keys, 3)}.'
        )

    names = adapter.get_row_names(classes, current)
    name_to_index = {name: index for index, name in enumerate(names)}
    old_names = adapter.get_row_names(old_classes, weights)
    if num_missing := sum(name not in name_to_index for name in old_names):
        raise InputError(
            f'{source} has {num_missing} nodes that are missing from this '
            'tree or have other parents. A later tree may only add nodes.'
        )
    indices = [name_to_index[name] for name in old_names]
    class_rows = adapter.class_rows()
    capacity = len(old_names)
    for key, tensor in current.items():
        rows, shape = class_rows.get(key), tuple(tensor.shape)
        if rows is not None:
            if has_reserved:
                capacity = max(
                    rows.count_classes(expanded[key]), len(old_names)
                )
            shape = (rows.count_rows(capacity), *shape[1:])
        if expanded[key].shape != shape:
            raise InputError(
                f'{mismatch} {key!r} has the shape '
                f'{tuple(expanded[key].shape)}, expected {shape}'
                + (f' for {len(old_classes)} class names.' if rows else '.')
            )
        if rows is not None and fresh:
            expanded[key] = tensor
        elif rows is not None:
            expanded[key] = _remap_rows(expanded[key], tensor, rows, indices)
    adapter.model.load_state_dict(expanded)
    if list(names) != list(old_names):
        adapter.verify_class_rows()
    return capacity - len(old_names)


def _rename_legacy_keys(model: nn.Module, weights: dict) -> dict[str, Any]:
    """Return ``weights`` with the keys that ``model`` gives them on loading.

    mmdet's modules rename the keys of early releases while they load, so each
    tensor is intercepted just before it would be copied.
    """
    renamed, keys = {}, model.state_dict().keys()

    def intercept(module: Any, state_dict: dict, prefix: str, *_: Any) -> None:
        for name in (*module._parameters, *module._buffers):
            if (key := prefix + name) in keys and key in state_dict:
                renamed[key] = state_dict.pop(key)

    with ExitStack() as stack:
        for module in model.modules():
            handle = module.register_load_state_dict_pre_hook(intercept)
            stack.enter_context(handle)
        unexpected = model.load_state_dict(weights, strict=False)[1]
    return renamed | dict.fromkeys(unexpected)


def truncate_unused_rows(
    adapter: HeadAdapter, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the ``weights`` that exceed ``adapter``'s classes, truncated.

    mmdet allows training a head with more outputs than the dataset's classes.
    """
    current = adapter.model.state_dict()
    return {
        key: _remap_rows(weights[key], current[key], rows, [])
        for key, rows in adapter.class_rows().items()
        if key in weights
        and len(weights[key]) > len(current[key])
        and len(weights[key])
        == rows.count_rows(rows.count_classes(weights[key]))
    }


def _remap_rows(
    source: Tensor, target: Tensor, rows: ClassRows, indices: list[int]
) -> Tensor:
    """Return ``source`` in the shape of ``target``, its rows at ``indices``.

    Reserved rows move to the lowest unused indices.
    """
    result = source.new_full((len(target), *source.shape[1:]), rows.fill)
    before, classes, after = rows.split_groups(result)
    old_before, _, old_after = rows.split_groups(source)
    before.copy_(old_before)
    after.copy_(old_after)
    if rows.background:
        classes += old_after[:, -1:]
    elif rows.from_mean:
        mean = rows.view_by_class(source).mean(dim=1, keepdim=True)
        rows.view_by_class(result).add_(mean)
    unused = sorted(set(range(rows.count_classes(target))).difference(indices))
    indices = [*indices, *unused][: rows.count_classes(source)]
    rows.view_by_class(result)[:, indices] = rows.view_by_class(source)[
        :, : len(indices)
    ]
    return result
