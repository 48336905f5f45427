"""RNOL through `run` and `report`, on the demo's boards."""

import pytest
import torch
from helpers import STEPS, build_rcnn_config, save_as_stock
from mmdet.apis import DetInferencer
from mmdet.registry import MODELS

from mmdet_cl import InputError, apis
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.config import expand_config, load_config
from mmdet_cl.reporting.comparison import build_comparisons
from mmdet_cl.utils.errors import InputWarning

CLASSES = (*STEPS[0], *STEPS[1])
BIAS = 'roi_head.bbox_head.fc_cls.bias'


@pytest.fixture(scope='module')
def finished_runs(boards, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp('rnol')
    runs = apis.run(
        build_rcnn_config(boards),
        ['rnol', 'finetune-fresh'],
        work_dir=work_dir,
    )
    return work_dir, {(run['method'], run['step']): run for run in runs}


def test_steps_activate_nodes_and_preserve_shapes(finished_runs):
    work_dir, runs = finished_runs
    for step in range(3):
        reserved, plain = (
            read_checkpoint(work_dir / runs[method, step]['checkpoint'])
            for method in ('rnol', 'finetune-fresh')
        )
        assert reserved.classes == plain.classes == CLASSES[: 4 + step]
        assert len(reserved.weights[BIAS]) == 7
        assert len(plain.weights[BIAS]) == 5 + step
        assert tuple(runs['rnol', step]['ap']) == reserved.classes


@pytest.mark.parametrize('with_config', [False, True])
def test_inferencer_predicts_only_active_classes(
    finished_runs, boards, with_config
):
    work_dir, runs = finished_runs
    checkpoint = str(work_dir / runs['rnol', 1]['checkpoint'])
    inferencer = DetInferencer(
        build_rcnn_config(boards) if with_config else None, checkpoint
    )
    inferencer.model.roi_head.bbox_head.fc_cls.bias.data[5] += 3  # reserved
    (predictions,) = inferencer(str(next(boards.rglob('*.jpg'))))[
        'predictions'
    ]
    assert tuple(inferencer.model.dataset_meta['classes']) == CLASSES[:5]
    assert len(predictions['labels']) == 100 and max(predictions['labels']) < 5


def test_report_plots_curves(finished_runs):
    work_dir, runs = finished_runs
    first, last = runs['rnol', 2]['curve']
    assert (first['iters'], last['iters']) == (1, 3)
    assert last['map'] == runs['rnol', 2]['map']
    page = apis.report([work_dir])[0].read_text('utf-8')
    assert 'mAP by iteration' in page
    assert 'Iterations to match finetune-fresh' in page


def test_iterations_to_match_use_mean_curve(finished_runs):
    template = finished_runs[1]['rnol', 2]
    curves = {
        ('finetune-fresh', 0): [10, 30],
        ('rnol', 0): [10, 40],
        ('rnol', 1): [30, 80],
        ('joint', 0): [1, 29],
    }
    (comparison,) = build_comparisons(
        dict(
            template,
            method=method,
            seed=seed,
            map=maps[-1],
            curve=[dict(iters=i, map=x) for i, x in zip((100, 200), maps)],
        )
        for (method, seed), maps in curves.items()
    )
    cells = comparison.build_summary_rows()[-1].cells
    assert [cell and str(cell) for cell in cells] == [None, '200', '125', None]


def test_stock_checkpoint_expansion_is_reported(boards, tmp_path):
    cfg = build_rcnn_config(
        boards, {'continual.scenario.steps': '4+2', 'continual.curve': None}
    )
    stock = expand_config(
        load_config(cfg, {'continual.method': 'finetune'})
    ).model
    stock.roi_head.bbox_head.type = 'Shared2FCBBoxHead'
    model = MODELS.build(stock).student
    path = save_as_stock(tmp_path / 'stock.pth', model, CLASSES[:4])
    cfg.continual.update(step=1, previous=str(path))
    cfg.optim_wrapper.optimizer.lr = 0
    with pytest.warns(InputWarning, match="0 reserved .* 'crystal', 'diode'"):
        before, after = apis.run(cfg, work_dir=tmp_path / 'run')
    weights = read_checkpoint(tmp_path / 'run' / after['checkpoint']).weights
    assert torch.equal(
        weights[BIAS][[0, 1, 2, 3, 6]], model.state_dict()[BIAS]
    )
    assert tuple(before['ap']) == CLASSES[:4]


@pytest.mark.parametrize(
    'method, capacity, expected',
    [
        ('rnol', None, [6, 6, 6]),
        ('rnol', 5, [5, 5, 6]),
        ('mma', 8, [8, 8, 8]),
        ('mma', None, [None] * 3),
        ('finetune', 8, [None] * 3),
    ],
)
def test_capacity_per_step(method, capacity, expected):
    options = {
        'continual.method': method,
        'model.roi_head.bbox_head.capacity': capacity,
    }
    heads = [
        expand_config(
            build_rcnn_config('', {**options, 'continual.step': step})
        ).model.roi_head.bbox_head
        for step in range(3)
    ]
    assert [head.get('capacity') for head in heads] == expected


def test_invalid_capacity_and_head_are_rejected():
    with pytest.raises(InputError, match='capacity of 3, but 4 classes'):
        expand_config(
            build_rcnn_config('', {'model.roi_head.bbox_head.capacity': 3})
        )
    with pytest.raises(InputError, match='only in a Faster R-CNN'):
        expand_config(
            load_config('demo/boards.py', {'continual.method': 'rnol'})
        )


def test_browse_draws_rcnn_boxes(finished_runs, boards, tmp_path):
    work_dir, runs = finished_runs
    cfg = build_rcnn_config(boards, {'continual.method': 'gt-prime'})
    teacher = work_dir / runs['rnol', 0]['checkpoint']
    (image_path,) = apis.browse(cfg, teacher, 1, tmp_path)
    assert image_path.read_bytes().startswith(b'\x89PNG')
