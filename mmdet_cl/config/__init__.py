"""From a config's ``continual`` dict to the config of one step."""

from .expansion import build_step_config, expand_config
from .files import load_config
from .method_spec import MethodSpec, resolve_method
from .step_spec import StepSpec

__all__ = [
    'MethodSpec', 'StepSpec', 'build_step_config', 'expand_config',
    'load_config', 'resolve_method',
]  # fmt: skip
