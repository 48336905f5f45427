"""``report``: tables and plots across runs."""

from collections.abc import Sequence
from pathlib import Path

from ..reporting import page, tables
from ..reporting.comparison import build_comparisons
from ..structures.results import read_results
from ..utils.errors import InputError
from ..utils.files import wrap_parse_errors
from ..utils.storage import write_bytes_atomically


def report(
    work_dirs: Sequence[str | Path], out_dir: str | Path | None = None
) -> list[Path]:
    """Write ``report.html``, ``.md``, ``.tex`` and ``.csv``.

    Args:
        work_dirs: Directories that ``run`` wrote, or results files in them.
        out_dir: The first of those directories by default.

    Returns:
        The files written.
    """
    files = [
        path if path.is_file() else path / 'results.json'
        for path in map(Path, work_dirs)
    ]
    runs = [
        dict(run, directory=file.parent)
        for file in files
        for run in read_results(file)
    ]
    source = ', '.join(map(str, files))
    if not runs:
        raise InputError(f'There are no runs to report in {source}.')
    with wrap_parse_errors(source, 'results'):
        comparisons = build_comparisons(runs)
    texts = dict(
        html=page.to_html(comparisons),
        md=tables.to_markdown(comparisons),
        tex=tables.to_latex(comparisons),
        # Without the BOM, Excel reads UTF-8 as another encoding.
        csv='\ufeff' + tables.to_csv(comparisons),
    )
    directory = Path(out_dir or files[0].parent)
    paths = [directory / f'report.{suffix}' for suffix in texts]
    for path, text in zip(paths, texts.values()):
        write_bytes_atomically(path, text.encode())
    return paths
