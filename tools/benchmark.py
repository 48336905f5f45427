"""Time training, testing and inference beside stock MMDetection.

Both sides run the same network on the same generated images and batch size,
data loading included. Each has its own process, so that neither gains from
the other's settings, and they take turns. Peak memory is the GPU's, or else
what the process holds beyond its imports.

Stock has mmdet's own head, loss and pipeline, and on a GPU --amp. Where we
have a teacher, it runs a frozen one too and distils its outputs. It builds
no GT′ and replays nothing, so it does less work than we do. The row for
`add` is its training step, without the synthesis that comes before.

The row faster-rcnn-r18-reserve is the cost of ten reserved nodes. Its other
side is not stock but our own step with none.

The rows yolox-nano-* are whole commands, start-up included, on the real data
that MMDET_CL_DATA names. Their memory is the largest process's. Stock's side
of `add` is tools/train.py, fine-tuning with the model's own recipe.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from benchmarks.commands import COMMAND_ROWS, CommandRows
from benchmarks.rows import DEFAULT_ROWS, ROWS
from benchmarks.sides import prepare_configs
from benchmarks.turns import compare_sides
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from mmdet_cl.optimization.runtime_setup import describe_hardware


def format_row(row: dict) -> str:
    """Return the lines that describe ``row``."""
    lines = [f'{row["name"]}: {row["ratio"]:.2f}x']
    for side in ('ours', 'stock'):
        if f'{side}_range' in row:
            detail = '{:.2f} to {:.2f}'.format(*row[f'{side}_range'])
        else:
            detail = f'{row[f"{side}_seconds"]:.1f} s'
        if f'{side}_ap' in row:
            detail += f', AP50 {row[f"{side}_ap"]:.1f}'
        lines.append(
            f'  {side:5} {row[side]:7.2f} images/s ({detail}), '
            f'peak {row[f"{side}_peak_mib"]:.0f} MiB'
        )
    return '\n'.join(lines)


def main() -> None:
    data = os.getenv('MMDET_CL_DATA', '')
    has_data = bool(data) and Path(data, 'yolox-nano-coco').is_dir()
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        '--rows',
        nargs='+',
        choices=[*COMMAND_ROWS, *ROWS],
        default=[*(COMMAND_ROWS if has_data else ()), *DEFAULT_ROWS],
        metavar='ROW',
        help=', '.join([*COMMAND_ROWS, *ROWS]),
    )
    parser.add_argument('--turns', type=int, default=3)
    parser.add_argument('--json', action='store_true')
    args = parser.parse_args()
    if args.turns < 1:
        parser.error('--turns must be at least 1.')
    if not has_data and COMMAND_ROWS.keys() & args.rows:
        parser.error('The yolox-nano rows need MMDET_CL_DATA.')

    results = []
    with (
        redirect_stdout(sys.stderr if args.json else sys.stdout),
        tempfile.TemporaryDirectory() as command_directory,
    ):
        commands = CommandRows(Path(data), Path(command_directory))
        init_default_scope('mmdet')
        MMLogger.get_current_instance().setLevel('ERROR')
        hardware = f'{describe_hardware()}, torch {torch.__version__}'
        print(hardware)
        for name in args.rows:
            if name in COMMAND_ROWS:
                result = COMMAND_ROWS[name](commands)
            else:
                with tempfile.TemporaryDirectory() as directory:
                    sides = prepare_configs(Path(directory), ROWS[name])
                    result = compare_sides(ROWS[name].work, sides, args.turns)
            results.append(dict(name=name, **result, hardware=hardware))
            print(format_row(results[-1]), flush=True)
    if args.json:
        print(json.dumps(results, indent=2))


if __name__ == '__main__':
    main()
