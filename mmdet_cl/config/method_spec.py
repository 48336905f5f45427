"""Resolution of ``continual.method`` into a ``MethodSpec``."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..annotations.replay_sources import REPLAY_SOURCE_KEYS
from ..utils.config_dicts import get_type_name
from ..utils.errors import InputError, check_keys, format_names, suggest_name
from ..utils.paths import CONFIG_ROOT
from .composite import BranchOptions, parse_branch_options
from .files import load_config

_METHODS_DIRECTORY = CONFIG_ROOT / '_base_' / 'methods'
_KEYS = (
    'terms', 'base_terms', 'scaled_terms', 'start', 'protocol', 'fresh',
    'reserve', 'branch',
)  # fmt: skip
STARTS = ('previous', 'scratch', 'unchanged')


@dataclass(frozen=True)
class MethodSpec:
    """The resolved definition of a method.

    Attributes:
        name: Its name in results.
        terms: Configs of its terms in every step but the first, by name.
        base_terms: Terms that it adds to the plain loss in step 0.
        start: ``'previous'`` grows the previous model and trains it,
            ``'scratch'`` trains a new one as step 0 does, and ``'unchanged'``
            trains nothing.
        protocol: If set, it replaces the scenario's after step 0.
        imports: The modules that register its terms, if external.
        fresh: Whether the output layers are reinitialised, not expanded.
        reserve: True reserves nodes for all future classes, unless the head
            specifies a capacity. False reserves none, even if it does.
        branch: If set, the previous model is frozen and a branch is trained
            with the detector's own loss, instead of ``terms``.
        replay_sources: ``unlabelled``, ``old_sample`` and ``rename``, from the
            config of its branch or its ``ReplayTerm``.
    """

    name: str
    terms: dict[str, dict]
    base_terms: dict[str, dict]
    start: str
    protocol: str | None
    imports: Sequence[str]
    fresh: bool
    reserve: bool | None
    branch: BranchOptions | None
    replay_sources: dict

    @property
    def has_replay(self) -> bool:
        """Return whether one of ``terms`` is a ``ReplayTerm``."""
        return 'ReplayTerm' in map(get_type_name, self.terms.values())

    def __post_init__(self) -> None:
        keys = [x for x in REPLAY_SOURCE_KEYS if self.replay_sources.get(x)]
        has_verifier = self.branch and self.branch.verifier
        if keys and not (self.has_replay or has_verifier):
            raise InputError(
                f'The method {self.name!r} does not accept '
                f'{" or ".join(keys)}. Use branch or auto.'
            )


def list_method_names() -> list[str]:
    """Return the names of the shipped methods."""
    return sorted(path.stem for path in _METHODS_DIRECTORY.glob('*.py'))


def resolve_method(spec: str | Mapping[str, Any]) -> MethodSpec:
    """Load a method's definition, and apply any overrides.

    Args:
        spec: A shipped method's name, or the path of a config that sets
            ``method``. A suffix such as ``@5`` multiplies the weights of its
            ``scaled_terms``. Or a dict, whose other keys change the method
            that its ``name`` names, or define a new one. None removes a term.
    """
    if not isinstance(spec, str | Mapping):
        raise InputError(f'A method is a name or a dict, but got {spec!r}.')
    overrides = dict(name=spec) if isinstance(spec, str) else dict(spec)
    name, factor = str(overrides.pop('name', '')), None
    if match := re.fullmatch(r'(.+)@(\d*\.?\d+)', name):
        name, factor = match.groups()

    path = (
        Path(name)
        if name.endswith('.py')
        else _METHODS_DIRECTORY / f'{name}.py'
    )
    if path.is_file() or name.endswith('.py'):
        cfg, name = load_config(path), path.stem
        if 'method' not in cfg:
            raise InputError(f'{path} does not set `method`.')
    elif name and overrides.keys() & {'terms', 'branch'}:
        cfg = Config(dict(method={}))
    else:
        raise InputError(
            f'Unknown method {name!r}. '
            f'{suggest_name(name, list_method_names())}'
        )
    cfg.merge_from_dict(dict(method=overrides))
    fields = cfg.to_dict()['method']
    check_keys(fields, _KEYS, f'the method {name!r}')

    terms = _validate_terms(fields.get('terms', {}), name)
    if factor is not None:
        scaled_keys = terms.keys() & fields.get('scaled_terms', ())
        if not scaled_keys:
            raise InputError(
                f'The method {name!r} has no `scaled_terms` for '
                f'@{factor} to apply to.'
            )
        for key in scaled_keys:
            terms[key]['weight'] = terms[key].get('weight', 1) * float(factor)
        name = f'{name}@{factor}'
    start = fields.get('start', 'previous')
    if start not in STARTS:
        raise InputError(
            f'Unknown start {start!r} in the method {name!r}. '
            f'{suggest_name(str(start), STARTS)}'
        )
    # Terms read no files, so these keys are not passed to their constructor.
    replay_terms = [
        x for x in terms.values() if get_type_name(x) == 'ReplayTerm'
    ]
    replay_sources = {
        key: source_cfg.pop(key)
        for source_cfg in (*replay_terms, fields.get('branch') or {})
        for key in source_cfg.keys() & {*REPLAY_SOURCE_KEYS, 'rename'}
    }
    branch = None
    if 'branch' in fields:
        if extra_keys := sorted(fields.keys() - {'branch', 'protocol'}):
            raise InputError(
                f'The method {name!r} trains a branch, and so takes no '
                f'{format_names(extra_keys)}.'
            )
        branch = parse_branch_options(fields['branch'])
    elif bool(terms) == (start == 'unchanged'):
        raise InputError(
            f'The method {name!r} must have terms if, and only if, it trains.'
        )
    return MethodSpec(
        name,
        terms,
        _validate_terms(fields.get('base_terms', {}), name),
        start,
        fields.get('protocol'),
        get_custom_imports(cfg),
        fields.get('fresh', False),
        fields.get('reserve'),
        branch,
        replay_sources,
    )


def get_custom_imports(cfg: Config | dict) -> list[str]:
    """Return the modules in the ``custom_imports`` of ``cfg``."""
    imports = cfg.get('custom_imports', {}).get('imports', [])
    return [imports] if isinstance(imports, str) else list(imports)


def _validate_terms(terms: dict, method: str) -> dict[str, dict]:
    terms = {key: term for key, term in terms.items() if term is not None}
    for key, term in terms.items():
        if not isinstance(term, dict):
            raise InputError(
                f'The term {key!r} of {method!r} must be a dict, but got '
                f'{term!r}. Did you mean {key}.weight?'
            )
    typed_keys = [key for key, term in terms.items() if 'type' in term]
    for key in terms.keys() - typed_keys:
        raise InputError(
            f'The method {method!r} has no term {key!r} to '
            f'change. {suggest_name(key, typed_keys)}'
        )
    return terms
