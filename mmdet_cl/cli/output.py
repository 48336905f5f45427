"""The result of each command, as JSON values and as text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..reporting.addition import format_summary
from ..reporting.comparison import build_comparisons
from ..reporting.tables import format_comparison, format_table
from ..structures.results import RESULTS_FORMAT
from ..utils.errors import format_names


def _format_split(steps: list[dict]) -> str:
    rows = [[i, step['images'], step['boxes']] for i, step in enumerate(steps)]
    counts = format_table([['step', 'images', 'boxes'], *rows]).splitlines()
    names = ['classes', *(format_names(step['classes'], 20) for step in steps)]
    return '\n'.join(map('  '.join, zip(counts, names)))


def _format_score(result: dict) -> str:
    titles = dict(map='mAP', old='Old mAP', new='New mAP', f1='F1ⁱ')
    rows = [
        *result['ap'].items(),
        *((x, result[k]) for k, x in titles.items()),
    ]
    return format_table(
        [[k, '–' if x is None else f'{x:.2f}'] for k, x in rows]
    )


def format_result(
    name: str, result: Any, arguments: Mapping
) -> tuple[Any, str]:
    """Return a command's output as JSON values and as text.

    Args:
        name: The command's function in ``apis``.
        result: Its return value.
        arguments: Its keyword arguments.
    """
    match name:
        case 'add' | 'merge':
            return result, format_summary(result)
        case 'edit':
            return result, (
                f'{len(result["classes"])} classes: '
                f'{format_names(result["classes"], 20)}\n'
                f'Config:     {result["config"]}\n'
                f'Checkpoint: {result["checkpoint"]}'
            )
        case 'predict':
            from ..reporting.evaluation import format_prediction

            return result, format_prediction(result)
        case 'evaluate':
            from ..reporting.evaluation import format_evaluation

            return result, format_evaluation(result)
        case 'export':
            from ..reporting.export import format_export

            return result, format_export(result)
        case 'split':
            return result, _format_split(result['steps'])
        case 'score':
            return result, _format_score(result)
        case 'run' | 'demo':
            text = '\n'.join(map(format_comparison, build_comparisons(result)))
            if name == 'demo':
                text += (
                    f'\n\nOpen {Path(arguments["work_dir"], "report.html")}'
                )
            return dict(format=RESULTS_FORMAT, runs=result), text
        case 'anchors':
            pairs = [(round(w, 1), round(h, 1)) for w, h in result['anchors']]
            return result, (
                f'anchors={pairs}\nMean IoU {result["mean_iou"]:.3f} over '
                f'{result["boxes"]} boxes. For other k, see '
                f'{arguments["plot"]}'
            )
        case 'tree':
            return result, '\n'.join(map(' > '.join, result['paths'].values()))
    files = list(map(str, result if isinstance(result, list) else [result]))
    return dict(files=files), '\n'.join(files)
