"""Comparisons as Markdown, LaTeX, CSV and plain text.

Class and method names are users' text, and are escaped for each format.
"""

import csv
import io
import re
from collections.abc import Sequence

from .comparison import Comparison, Row

_MARKDOWN_SPECIAL = re.compile(r'[\\`*_\[\]<>|&~$!#:]')
_LATEX_ESCAPES = {
    **{char: f'\\{char}' for char in '#$%&_{}'},
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
    '±': r'$\pm$',
    'ⁱ': '$^i$',
    '′': "$'$",
    '–': '--',
    # At the start of a row these would be arguments of the \\ before it.
    '[': '{[}',
    '*': '{*}',
}


def _build_grid(
    comparison: Comparison, rows: Sequence[Row]
) -> list[list[str]]:
    """Return the header and ``rows`` as text, each cell on one line."""
    grid = [['', *comparison.columns]]
    grid += [
        [row.label, *(str(cell or '–') for cell in row.cells)] for row in rows
    ]
    return [[' '.join(cell.split()) for cell in line] for line in grid]


def format_table(grid: Sequence[Sequence[object]]) -> str:
    """Align the first column of ``grid`` left, and the others right."""
    lines = [[str(cell) for cell in line] for line in grid]
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    return '\n'.join(
        '  '.join(
            [label.ljust(first), *map(str.rjust, cells, widths)]
        ).rstrip()
        for label, *cells in lines
    )


def format_comparison(comparison: Comparison) -> str:
    """Format the summary of ``comparison``, with a line per method."""
    grid = _build_grid(comparison, comparison.build_summary_rows()[:5])
    return f'{comparison.title}\n{format_table(list(zip(*grid)))}'


def to_markdown(comparisons: Sequence[Comparison]) -> str:
    """Format ``comparisons`` as Markdown tables."""
    parts = []
    for comparison in comparisons:
        header, *lines = (
            [_MARKDOWN_SPECIAL.sub(r'\\\g<0>', cell) for cell in line]
            for line in _build_grid(comparison, comparison.build_rows())
        )
        rule = ['---', *['---:'] * len(comparison.columns)]
        table = ''.join(
            f'| {" | ".join(line)} |\n' for line in (header, rule, *lines)
        )
        parts.append(f'## {comparison.title}\n\n{table}')
    return '\n'.join(parts)


def to_latex(comparisons: Sequence[Comparison]) -> str:
    """Format ``comparisons`` as LaTeX tables that need no package."""
    lines = []
    for comparison in comparisons:
        rows = comparison.build_rows()
        groups = [None, *(row.group for row in rows), None]
        lines += [
            r'\begin{table}',
            r'\centering',
            rf'\caption{{{comparison.title}}}',
            rf'\begin{{tabular}}{{l{"r" * len(comparison.columns)}}}',
            r'\hline',
        ]
        for i, line in enumerate(_build_grid(comparison, rows)):
            cells = (
                cell.translate(str.maketrans(_LATEX_ESCAPES)) for cell in line
            )
            rule = r' \hline' if groups[i] != groups[i + 1] else ''
            lines.append(' & '.join(cells) + rf' \\{rule}')
        lines += [r'\end{tabular}', r'\end{table}', '']
    return '\n'.join(lines)


def _escape_formula(cell: str) -> str:
    """Quote a ``cell`` that a spreadsheet would evaluate."""
    return f"'{cell}" if cell.startswith(tuple('=+-@\t\r')) else cell


def to_csv(comparisons: Sequence[Comparison]) -> str:
    """Format ``comparisons`` as CSV, with one unrounded cell per line."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow('table kind row method mean spread seeds'.split())
    for comparison in comparisons:
        for label, group, cells in comparison.build_rows():
            for method, cell in zip(comparison.columns, cells):
                names = map(_escape_formula, (label, method))
                values = cell or (None, None, 0)
                writer.writerow([comparison.title, group, *names, *values])
    return out.getvalue()
