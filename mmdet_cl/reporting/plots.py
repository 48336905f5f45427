"""The report's plots, as SVG."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .comparison import Chain, Comparison, Stat

_STYLE = {
    'svg.fonttype': 'none',  # the browser draws the text, in any script
    'svg.hashsalt': '',
    'text.parse_math': False,
    'font.size': 10,
    'axes.spines.top': False,
    'axes.spines.right': False,
}
_MARKERS = 'osD^vP'


def _render_svg(
    draw: Callable, data: Any, width: float, height: float
) -> bytes:
    """Return the SVG of ``draw(axes, data)``, with a size in inches."""
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore
        warnings.filterwarnings('ignore', 'Glyph')
        figure = Figure(figsize=(width, height))
        axes = figure.subplots()
        axes.grid(alpha=0.25)
        draw(axes, data)
        out = io.BytesIO()
        figure.savefig(
            out, format='svg', bbox_inches='tight', metadata=dict(Date=None)
        )
    return out.getvalue()


def _get_style(index: int, **style: Any) -> dict:
    """Return the colour and marker of the method ``index``, plus ``style``."""
    style.update(marker=_MARKERS[index % len(_MARKERS)], capsize=3)
    return dict(style, color=colormaps['tab10'](index % 10))


def _to_arrays(stats: Iterable[Stat | None]) -> np.ndarray:
    """Return (2, N) means and standard deviations, NaN where undefined."""
    return np.array([x[:2] if x else (None, None) for x in stats], float).T


def _add_legend(axes: Axes, methods: Iterable[str]) -> None:
    lines = [container[0] for container in axes.containers]  # no error bars
    position: dict = dict(loc='upper left', bbox_to_anchor=(1, 1))
    axes.legend(lines, list(methods), frameon=False, **position)


def _draw_map_by_step(axes: Axes, comparison: Comparison) -> None:
    steps = range(comparison.step + 1)
    for i, chains in enumerate(comparison.columns.values()):
        maps = ([x[s]['map'] for x in chains if s in x] for s in steps)
        stats = map(Stat.from_values, maps)
        axes.errorbar(steps, *_to_arrays(stats), **_get_style(i))
    axes.set(xticks=steps, xlabel='Step', ylabel='mAP')
    _add_legend(axes, comparison.columns)


def _draw_map_by_iteration(axes: Axes, comparison: Comparison) -> None:
    curves = comparison.compute_curves()
    for method, curve in curves.items():
        style = _get_style(list(comparison.columns).index(method))
        axes.errorbar(list(curve), *_to_arrays(curve.values()), **style)
    axes.set(xlabel='Iteration', ylabel='mAP', xlim=(0, None))
    _add_legend(axes, curves)


def _draw_old_against_new(axes: Axes, comparison: Comparison) -> None:
    """Draw each method as a point, over contours of F1ⁱ."""
    new, new_std = _to_arrays(comparison.reduce_final('new'))
    old, old_std = _to_arrays(comparison.reduce_final('old'))
    for i in range(len(comparison.columns)):
        style = _get_style(i, linestyle='', markersize=7)
        axes.errorbar(new[i], old[i], old_std[i], new_std[i], **style)
    top = 1.08 * np.nanmax([*new, *old, 10])
    x, y = np.meshgrid(*[np.linspace(0.1, top, 60)] * 2)
    f1 = 2 * x * y / (x + y)
    contours = axes.contour(x, y, f1, 5, colors='0.7', linewidths=0.7)
    axes.clabel(contours, fontsize=8)
    limits = (-top / 30, top)
    axes.set(xlim=limits, ylim=limits, xlabel='New mAP', ylabel='Old mAP')
    _add_legend(axes, comparison.columns)


def _draw_class_changes(axes: Axes, comparison: Comparison) -> None:
    """Draw each class's AP, minus its AP in the earliest model."""

    def compute_change(name: str, chain: Chain) -> float | None:
        first = chain[min(chain)]['ap'].get(name) or 0
        last = chain[comparison.step]['ap'][name]
        return None if last is None else last - first

    names = comparison.classes
    ticks, right = np.arange(len(names)), len(names) - 0.5
    rows = [comparison.reduce_seeds(partial(compute_change, x)) for x in names]
    shifts = np.linspace(-0.35, 0.35, len(comparison.columns) + 2)[1:-1]
    for i, stats in enumerate(zip(*rows)):
        style = _get_style(i, linestyle='', markersize=4.5)
        axes.errorbar(ticks + shifts[i], *_to_arrays(stats), **style)
    axes.axhline(0, color='0.3', linewidth=0.8)
    num_old = len(comparison.scenario.steps[0])
    axes.axvspan(num_old - 0.5, right, color='0.94', zorder=0)
    axes.set_xticks(
        ticks, names, rotation=45, ha='right', rotation_mode='anchor'
    )
    axes.set(xlim=(-0.5, right), ylabel='Change in AP')
    _add_legend(axes, comparison.columns)


def plot_comparison(comparison: Comparison) -> list[bytes]:
    """Return the plots of ``comparison``, in the template's order."""
    width = max(12, 0.25 * len(comparison.classes))
    plots = [
        _render_svg(_draw_map_by_step, comparison, 5, 4),
        _render_svg(_draw_old_against_new, comparison, 5, 4),
        _render_svg(_draw_class_changes, comparison, width, 3.6),
    ]
    if comparison.compute_curves():
        plots.append(_render_svg(_draw_map_by_iteration, comparison, 11, 4.2))
    return plots


def plot_iou_by_k(mean_ious: Mapping[int, float], selected_k: int) -> bytes:
    """Plot ``mean_ious`` by the number of anchors, and mark ``selected_k``."""

    def draw(axes: Axes, ious: Mapping[int, float]) -> None:
        axes.plot(list(ious), list(ious.values()), marker='o')
        axes.axvline(selected_k, color='0.6', linestyle='--', zorder=0)
        axes.set(xticks=list(ious), xlabel='k', ylabel='Mean IoU')

    return _render_svg(draw, mean_ious, 6, 4)
