"""``demo``: a whole scenario on generated circuit boards."""

import shutil
from pathlib import Path
from typing import Any

from ..config import load_config
from ..datasets.boards import write_boards
from ..structures.scenario import Scenario
from ..utils.paths import config_path
from ..utils.storage import lock_directory
from .reports import report
from .runs import run

METHODS = ('unchanged', 'finetune', 'gt-prime', 'auto')


def demo(work_dir: str | Path = 'work_dirs/demo') -> list[dict[str, Any]]:
    """Learn four classes, then add two by fine-tuning, GT′ and `auto`.

    It writes ``results.json`` and ``report.html`` in ``work_dir``, and
    returns the runs.
    """
    boards = Path(work_dir, 'boards').absolute()
    cfg = load_config(
        config_path('demo/boards.py'),
        {
            f'{split}_dataloader.dataset.data_root': str(boards)
            for split in ('train', 'test')
        },
    )
    with lock_directory(work_dir):
        if not boards.exists():
            partial = boards.with_suffix('.partial')
            shutil.rmtree(partial, ignore_errors=True)
            steps = Scenario.build(cfg.continual.scenario).steps
            write_boards(partial, steps, train_sizes=(480, 240), test_size=150)
            partial.rename(boards)
        runs = run(cfg, METHODS, work_dir=work_dir)
        report([work_dir])
        return runs
