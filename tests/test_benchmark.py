"""The benchmark runs and compares like with like. Nothing here is timed."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from helpers import ROOT, run_python
from mmdet.registry import MODELS
from mmengine.config import Config


@pytest.mark.slow
def test_a_row_is_reported():
    (row,) = json.loads(
        run_python(
            ROOT / 'tools/benchmark.py',
            *('--rows', 'centernet-r18-infer-one', '--turns', 1, '--json'),
        )
    )
    assert row['name'] == 'centernet-r18-infer-one'
    for side in ('ours', 'stock'):
        low, high = row[f'{side}_range']
        assert 0 < low <= row[side] <= high
        assert row[f'{side}_peak_mib'] > 0


def test_ratio_is_of_the_medians_after_a_warm_up(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / 'tools')
    from benchmarks import turns

    # The sides alternate.
    rates = iter([1000, 1, 30, 10, 90, 5, 60, 20])
    monkeypatch.setattr(turns, '_take_turn', lambda: (next(rates), 1))
    monkeypatch.setattr(
        turns, 'ProcessPoolExecutor', lambda *_: ThreadPoolExecutor(1)
    )
    monkeypatch.setattr(turns, 'multiprocessing', Mock())
    sides = dict(ours=Config(), stock=Config())
    result = turns.compare_sides('train', sides, 3)
    assert (result['ratio'], result['stock_range']) == (6, (5, 20))


@pytest.mark.parametrize('name', ['centernet-r18-train', 'gfl-r50-add'])
def test_stock_is_the_same_network_from_mmdets_parts(
    name, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / 'tools')
    from benchmarks import rows, sides

    configs = sides.prepare_configs(tmp_path, rows.ROWS[name])
    plugin, stock = (MODELS.build(cfg.model) for cfg in configs.values())
    assert [(k, x.shape) for k, x in plugin.state_dict().items()] == [
        (k, x.shape) for k, x in stock.state_dict().items()
    ]
    assert not any(
        type(part).__module__.startswith('mmdet_cl')
        for key, part in stock.named_modules()
        if key != 'neck'  # mmdet has none of that shape
    )
