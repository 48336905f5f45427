"""Runs grouped by method and reduced over seeds. Needs no torch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

from ..structures.results import derive_unchanged_result
from ..structures.scenario import Scenario

Run = dict[str, Any]
Chain = dict[int, Run]  # the runs of one method and seed, by step
Cells = list['Stat | None']  # one for each method
ITERS_TO_MATCH = 'Iterations to match'
_METRICS = {
    '11points': '11-point AP',
    'area': 'area AP',
    'coco': 'COCO AP',
    'coco-uncapped': 'uncapped COCO AP',
}


class Stat(NamedTuple):
    """A mean over seeds, and their sample standard deviation if several."""

    mean: float
    std: float | None
    num_seeds: int

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> Self | None:
        """Reduce the ``values`` that are not None, if there are any."""
        valid = [value for value in values if value is not None]
        std = stdev(valid) if len(valid) > 1 else None
        return cls(fmean(valid), std, len(valid)) if valid else None

    def __str__(self) -> str:
        if isinstance(self.mean, int):  # a count
            return str(self.mean)
        std = '' if self.std is None else f' ± {self.std:.1f}'
        return f'{self.mean:z.1f}{std}'


class Row(NamedTuple):
    """A table row, whose ``group`` is 'old', 'new' or 'summary'."""

    label: str
    group: str
    cells: Cells


class Comparison:
    """The ``runs`` of one scenario and test set, at their latest step.

    Attributes:
        columns: For each method, one chain per seed.
        unfinished: Labels of the chains that end before that step.
    """

    def __init__(self, runs: list[Run]) -> None:
        self.scenario = scenario = Scenario.build(runs[0]['scenario'])
        self.step = max(run['step'] for run in runs)
        self.classes = scenario.seen_classes(self.step)
        self.directories = list(
            dict.fromkeys(run['directory'] for run in runs)
        )
        sizes = '+'.join(str(len(names)) for names in scenario.steps)
        self.title = (
            f'{sizes} {scenario.protocol}, {_METRICS[runs[0]["metric"]]} '
            f'after step {self.step}'
        )

        variants: dict[tuple, dict[int, Chain]] = defaultdict(dict)
        directories: dict[str, Path] = {}
        for run in runs:
            seeds = variants[run['method'], run['variant']]
            seeds.setdefault(run['seed'], {}).setdefault(run['step'], run)
            directories.setdefault(run['variant'], run['directory'])
        num_variants = Counter(method for method, _ in variants)
        self.columns: dict[str, list[Chain]] = {}
        self.unfinished: list[str] = []
        for (label, variant), seeds in variants.items():
            if num_variants[label] > 1:  # one name, but different configs
                label = f'{label} ({directories[variant]})'
                if label in self.columns:
                    label = f'{label} {variant[:6]}'
            for seed, chain in seeds.items():
                if self.step in chain:
                    self.columns.setdefault(label, []).append(chain)
                else:
                    self.unfinished.append(f'{label}, seed {seed}')
        # The unchanged model often has a high mAP, so it is always shown.
        if not num_variants['unchanged']:
            unchanged = [
                {i: derive_unchanged_result(x[min(x)], i) for i in x}
                for x in next(iter(self.columns.values()))
            ]
            self.columns = dict(unchanged=unchanged, **self.columns)

    def get_group(self, name: str) -> str:
        """Return 'old' if the class ``name`` is of step 0, else 'new'."""
        return 'old' if name in self.scenario.new_classes(0) else 'new'

    def reduce_seeds(self, metric: Callable[[Chain], float | None]) -> Cells:
        """Return each method's statistics of ``metric`` over its chains."""
        columns = self.columns.values()
        return [Stat.from_values(map(metric, chains)) for chains in columns]

    def reduce_final(self, key: str) -> Cells:
        """Return each method's statistics of ``key`` at the last step."""
        return self.reduce_seeds(lambda chain: chain[self.step][key])

    def compute_curves(self) -> dict[str, dict[int, Stat | None]]:
        """Return mAP by iteration of the last step, for methods with any."""
        curves: dict[str, dict] = defaultdict(dict)
        for method, chains in self.columns.items():
            maps = defaultdict(list)
            for chain in chains:
                for point in chain[self.step].get('curve', ()):
                    maps[point['iters']].append(point['map'])
            for i in sorted(maps):
                curves[method][i] = Stat.from_values(maps[i])
        return dict(curves)

    def build_summary_rows(self) -> list[Row]:
        """Return the rows of the metrics that summarise all classes."""
        rows = {
            'mAP': self.reduce_final('map'),
            'Old mAP': self.reduce_final('old'),
            'New mAP': self.reduce_final('new'),
            'F1ⁱ': self.reduce_final('f1'),
            'Forgetting': self.reduce_seeds(_compute_forgetting),
            'Average over steps': self.reduce_seeds(_average_over_steps),
        }
        final_maps = dict(zip(self.columns, rows['mAP']))
        if joint := final_maps.get('joint'):
            rows['Gap to joint'] = [
                stat and stat._replace(mean=joint.mean - stat.mean)
                for stat in rows['mAP']
            ]
        curves = self.compute_curves()
        for baseline in ('finetune-fresh', 'finetune'):
            if baseline in curves and (target := final_maps[baseline]):
                rows[f'{ITERS_TO_MATCH} {baseline}'] = [
                    _compute_iters_to_match(curves.get(x, {}), target.mean)
                    for x in self.columns
                ]
                break
        return [Row(label, 'summary', cells) for label, cells in rows.items()]

    def build_rows(self) -> list[Row]:
        """Return the paper's layout: a row per class, then the summaries."""

        def build_row(name: str) -> Row:
            cells = self.reduce_seeds(lambda x: x[self.step]['ap'][name])
            return Row(name, self.get_group(name), cells)

        return [*map(build_row, self.classes), *self.build_summary_rows()]


def _compute_forgetting(chain: Chain) -> float | None:
    """Return the mean drop from each class's best earlier AP to its last."""
    *earlier, last = (chain[step]['ap'] for step in sorted(chain))
    drops = [
        max(ap[name] for ap in earlier if name in ap) - last[name]
        for name in (earlier[-1] if earlier else ())
        if last[name] is not None
    ]
    return fmean(drops) if drops else None


def _compute_iters_to_match(curve: dict, target: float) -> Stat | None:
    """Interpolate the first iteration where ``curve`` is at ``target``."""
    previous: tuple[int, float] | None = None
    for iters, stat in curve.items():
        if stat is None:
            continue
        if stat.mean >= target:
            if previous is not None:
                fraction = (stat.mean - target) / (stat.mean - previous[1])
                iters -= round(fraction * (iters - previous[0]))
            return Stat(iters, None, stat.num_seeds)
        previous = iters, stat.mean
    return None


def _average_over_steps(chain: Chain) -> float | None:
    stat = Stat.from_values(run['map'] for run in chain.values())
    return None if stat is None else stat.mean


def build_comparisons(runs: Iterable[Run]) -> list[Comparison]:
    """Group ``runs`` by scenario, test set and metric.

    A run's optional ``directory`` is the directory of its results file.
    """
    groups = defaultdict(list)
    for run in runs:
        key = (repr(run['scenario']), run['test_data'], run['metric'])
        groups[key].append({'directory': Path(), **run})
    return [Comparison(group) for group in groups.values()]
