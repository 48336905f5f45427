"""Inspecting configs. Needs no torch."""

from collections.abc import Iterator, Mapping
from typing import Any


def get_type_name(cfg: Mapping) -> str:
    """Return the ``type`` of ``cfg``, without its scope."""
    type_ = cfg.get('type', '')
    return getattr(type_, '__name__', type_).split('.')[-1]


def iterate_dicts(value: Any) -> Iterator[dict]:
    """Yield every dict nested in ``value``, parents first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from iterate_dicts(item)


def escape_config(text: str) -> str:
    """Escape ``'{{'`` in ``text``, which mmengine parses as a variable."""
    return text.replace('{{', '{\\x7b')
