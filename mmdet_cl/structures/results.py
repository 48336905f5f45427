"""The metrics of a step, and ``results.json``. Needs no torch."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from ..utils.errors import check_format
from ..utils.files import read_json, wrap_parse_errors
from ..utils.storage import write_bytes_atomically
from .scenario import Scenario

RESULTS_FORMAT = 1
SUMMARY_FORMAT = 1  # of the summary of `add`
# Detections below this score are in neither the samples nor the confusion.
DISPLAY_SCORE_THR = 0.3


def summarize_ap(
    ap: Mapping[str, float | None], scenario: Scenario
) -> dict[str, Any]:
    """Return overall, old and new mAP, and F1ⁱ, their harmonic mean (Eq. 8).

    Args:
        ap: The AP of each class. Means skip None, and are None if empty.
        scenario: Its step 0 has the old classes. All others are new.
    """

    def average(names: Iterable[str]) -> float | None:
        values = [x for name in names if (x := ap[name]) is not None]
        return fmean(values) if values else None

    base = scenario.new_classes(0)
    old, new = average(base), average(name for name in ap if name not in base)
    f1 = None
    if old is not None and new is not None:
        f1 = 2 * old * new / (old + new) if old + new else 0.0
    return dict(ap=dict(ap), map=average(ap), old=old, new=new, f1=f1)


def derive_unchanged_result(
    run: Mapping[str, Any], step: int
) -> dict[str, Any]:
    """Return the result of ``run`` at a later ``step``, without training."""
    scenario = Scenario.build(run['scenario'])
    ap = {
        name: run['ap'].get(name, 0.0 if run['confusion'][name] else None)
        for name in scenario.seen_classes(step)
    }
    return dict(run, **summarize_ap(ap, scenario), step=step, curve=[])


def read_results(path: Path) -> list[dict[str, Any]]:
    """Return the runs in the results file ``path``."""
    with wrap_parse_errors(path, 'results'):
        data = read_json(path)
        check_format(path, data['format'], RESULTS_FORMAT)
        return list(data['runs'])


def write_results(path: Path, runs: list[dict[str, Any]]) -> None:
    """Write ``runs`` atomically to the results file ``path``."""
    data = dict(format=RESULTS_FORMAT, runs=runs)
    write_bytes_atomically(path, json.dumps(data, indent=1).encode())
