"""The report as one self-contained HTML page."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from ..structures.results import DISPLAY_SCORE_THR
from ..utils.files import wrap_read_errors
from .comparison import ITERS_TO_MATCH, Comparison, Row, Run
from .plots import plot_comparison

_MAX_CONFUSIONS = 5
_LOWER_IS_BETTER = ('Forgetting', 'Gap to', ITERS_TO_MATCH)


def encode_data_uri(content: bytes, subtype: str = 'svg+xml') -> str:
    """Return a URI that embeds ``content``, an ``image/<subtype>``."""
    return f'data:image/{subtype};base64,{base64.b64encode(content).decode()}'


def _mark_best_cells(comparison: Comparison, row: Row) -> list[bool]:
    """Return a mask of the best cells, excluding the two reference methods."""
    means = {
        method: cell.mean
        for method, cell in zip(comparison.columns, row.cells)
        if cell and method not in ('joint', 'unchanged')
    }
    is_cost = row.group == 'summary' and row.label.startswith(_LOWER_IS_BETTER)
    best = (min if is_cost else max)(means.values(), default=None)
    return [
        len(means) > 1 and means.get(x) == best for x in comparison.columns
    ]


def _pool_confusion(comparison: Comparison, runs: list[Run]) -> dict:
    """Return percentages of each true class's objects, over all seeds."""
    counts = {
        name: sum((Counter(run['confusion'][name]) for run in runs), Counter())
        for name in comparison.classes
    }
    percentages = {
        name: {pred: 100 * n / row.total() for pred, n in row.items()}
        for name, row in counts.items()
    }
    # By count, so that one object of a rare class does not rank first.
    errors = sorted(
        (-n, name, pred, percentages[name][pred])
        for name, row in counts.items()
        for pred, n in row.items()
        if pred and comparison.get_group(pred) != comparison.get_group(name)
    )
    return dict(percentages=percentages, errors=errors[:_MAX_CONFUSIONS])


def _embed_samples(run: Run, images: dict[str, str]) -> list[dict]:
    """Return the samples of ``run``, and add their files to ``images``."""
    samples = []
    for sample in run['samples']:
        path = run['directory'] / sample['image']
        if path.is_file() and path.parent.name == 'samples':
            with wrap_read_errors(path, 'a sample image'):
                uri = encode_data_uri(path.read_bytes(), 'jpeg')
            images.setdefault(path.name, uri)
            samples.append(dict(sample, id=path.name))
    return samples


def _build_section(comparison: Comparison, images: dict[str, str]) -> dict:
    runs = {
        method: [chain[comparison.step] for chain in chains]
        for method, chains in comparison.columns.items()
    }
    rows = comparison.build_rows()
    return dict(
        comparison=comparison,
        rows=[(row, _mark_best_cells(comparison, row)) for row in rows],
        plots=list(map(encode_data_uri, plot_comparison(comparison))),
        confusion={m: _pool_confusion(comparison, x) for m, x in runs.items()},
        samples={m: _embed_samples(x[0], images) for m, x in runs.items()},
        final_runs=runs,
    )


def render_template(file_name: str, **values: object) -> str:
    """Render this package's template ``file_name``, escaping ``values``."""
    template = jinja2.Template(
        Path(__file__).with_name(file_name).read_text('utf-8'),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return template.render(values)


def to_html(comparisons: Sequence[Comparison]) -> str:
    """Render the tables, plots, confusion and samples of ``comparisons``."""
    images: dict[str, str] = {}
    sections = [_build_section(x, images) for x in comparisons]
    return render_template(
        'report.html',
        sections=sections,
        images=images,
        score_thr=DISPLAY_SCORE_THR,
    )
