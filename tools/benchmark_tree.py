"""Time the tree softmax in turns with a loop over its groups."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from torch.profiler import profile

from mmdet_cl.hierarchy import read_tree
from mmdet_cl.models import TreeSoftmax
from mmdet_cl.optimization.runtime_setup import retain_freed_memory

# Training takes the softmax at each box, and prediction at likely locations.
WORK = [(16, True), (64, True), (256, True), (64, False), (867, False)]


def build_loop_softmax(parents: list[int]) -> Callable[[Tensor], Tensor]:
    """Return a softmax that loops over the groups, in darknet's order."""
    runs = [(parent, len(list(run))) for parent, run in groupby(parents)]
    locations = [
        (i, j) for i, (_, size) in enumerate(runs) for j in range(size)
    ]

    def forward(logits: Tensor) -> Tensor:
        outputs: list[Tensor] = []
        for (parent, _), part in zip(
            runs, logits.split([n for _, n in runs], 1)
        ):
            part = part.log_softmax(dim=1)
            if parent >= 0:
                group, column = locations[parent]
                part = part + outputs[group][:, column, None]
            outputs.append(part)
        return torch.cat(outputs, dim=1)

    return forward


def time_call(function: Callable, logits: Tensor) -> float:
    start = time.perf_counter()
    out = function(logits)
    if logits.requires_grad:
        torch.autograd.grad(out, logits, out.detach())
    return 1000 * (time.perf_counter() - start)


def measure_peak_mib(function: Callable, logits: Tensor) -> float:
    with profile(profile_memory=True) as recorded:
        time_call(function, logits)
    used = peak = 0
    for event in sorted(recorded.events(), key=lambda x: x.time_range.start):
        used += event.self_cpu_memory_usage
        peak = max(peak, used)
    return peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('tree', help="a .tree file, such as YOLO9000's")
    parser.add_argument('--turns', type=int, default=9)
    args = parser.parse_args()
    retain_freed_memory()  # as in training and testing
    parents = read_tree(args.tree).get_parent_indices()
    sides: dict[str, Callable] = dict(
        ours=TreeSoftmax(parents), loop=build_loop_softmax(parents)
    )
    for rows, backward in WORK:
        logits = torch.randn(rows, len(parents), requires_grad=backward)
        torch.testing.assert_close(*(side(logits) for side in sides.values()))
        turns = [
            [time_call(side, logits) for side in sides.values()]
            for _ in range(args.turns)
        ]
        ours, loop = map(statistics.median, zip(*turns))
        row = dict(rows=rows, backward=backward, ours_ms=ours, loop_ms=loop)
        row['ratio'] = loop / ours
        for name, side in sides.items():
            row[f'{name}_mib'] = measure_peak_mib(side, logits)
        print(json.dumps({key: round(x, 1) for key, x in row.items()}))


if __name__ == '__main__':
    main()
