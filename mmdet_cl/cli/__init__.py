"""The ``mmdet-cl`` command: argument parsing and printing only."""

import io
import json
import logging
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout

from .. import apis
from ..utils.errors import InputError, InputWarning, MissingMMCVError
from ..utils.ranks import is_rank_zero
from .parser import parse_arguments


def _show_warning(
    message: Warning | str, category: type, *args: object, **kwargs: object
) -> None:
    # Suppress third-party warnings, which the user cannot act on.
    if category is InputWarning:
        print(f'mmdet-cl: warning: {message}', file=sys.stderr)


def _run_command(argv: Sequence[str] | None) -> None:
    name, as_json, arguments = parse_arguments(argv)
    from .output import format_result  # after parsing, so that --help is quick

    is_main_process = is_rank_zero()
    if name in ('add', 'demo', 'merge', 'run') and is_main_process:
        print('Loading MMDetection.', file=sys.stderr)  # which takes seconds
    with redirect_stdout(sys.stderr):  # whatever a library or config prints
        result = getattr(apis, name)(**arguments)
    data, text = format_result(name, result, arguments)
    if is_main_process:
        print(json.dumps(data, indent=2) if as_json else text)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors='backslashreplace')  # as stderr does
    logging.raiseExceptions = False  # a full disk would print many tracebacks
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run_command(argv)
    except (InputError, InputWarning, MissingMMCVError, OSError) as error:
        print(f'mmdet-cl: error: {error}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print('\nmmdet-cl: interrupted', file=sys.stderr)
        return 130
    return 0
