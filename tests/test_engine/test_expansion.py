import copy

import pytest
from helpers import MMDET, build_tiny_config
from mmengine.config import Config

from mmdet_cl import InputError, config_path
from mmdet_cl.config import expand_config, load_config
from mmdet_cl.config.method_spec import list_method_names
from mmdet_cl.models.terms import build_terms


def expand(options):
    return expand_config(load_config('demo/boards.py', options))


def test_scenario_override_propagates_to_config():
    cfg = load_config(
        'demo/boards.py',
        {
            'continual.scenario.steps': '3+2+1',
            'continual.step': 1,
            'custom_hooks': [dict(type='EmptyCacheHook')],
        },
    )
    before = copy.deepcopy(cfg.to_dict())
    out = expand_config(cfg)
    assert cfg.to_dict() == before
    assert out.model.bbox_head.num_classes == 5
    for part in (
        out.train_dataloader.dataset,
        out.test_dataloader.dataset,
        out.test_evaluator,
        out.custom_hooks[0].context,
    ):
        assert (part.scenario.steps, part.step) == ([3, 2, 1], 1)
    assert [hook.type for hook in out.custom_hooks] == [
        'ContinualHook',
        'PlainCheckpointHook',
        'EmptyCacheHook',
    ]
    assert expand_config(out).to_dict() == out.to_dict()


@pytest.mark.parametrize(
    'step, method, epochs',
    [
        (0, 'gt-prime', 9),
        (1, 'gt-prime', 4),
        (2, 'gt-prime', 4),
        (2, 'joint', 9),
    ],
)
def test_per_step_values(step, method, epochs):
    out = expand(
        {
            'continual.scenario.steps': '2x3',
            'continual.step': step,
            'continual.method': method,
            'train_cfg.max_epochs.per_step': [9, 4],
        }
    )
    assert out.train_cfg.max_epochs == epochs


def test_cfg_options_override_method():
    terms = expand(
        {
            'continual.step': 1,
            'continual.method.name': 'gt-prime',
            'continual.method.terms.distill': None,
            'continual.method.terms.gt_prime.assigner.score_thr': 0.4,
        }
    ).model.terms
    assert list(terms) == ['det', 'gt_prime']
    assert terms.gt_prime.assigner == dict(
        score_thr=0.4, iou_thr=0.8, max_per_img=50
    )


@pytest.mark.parametrize(
    'options, message',
    [
        ({'continual.stepp': 1}, "mean 'step'"),
        ({'continual.step': 2}, 'no step 2'),
        ({'continual.method': 'gtprime'}, "mean 'gt-prime'"),
        ({'continual.method': 'finetune@2'}, 'no `scaled_terms`'),
        ({'continual.method': 'absent.py'}, 'no such config'),
        ({'continual.method.terms.distil.weight': 1}, "mean 'distill'"),
        ({'continual.method.weight': 1}, "Unknown key 'weight'"),
        ({'continual.previous': 'a.pth'}, 'forget `continual.step`'),
        (
            {'model.bbox_head.type': 'SSDHead', 'continual.method': 'lwf'},
            "'lwf' needs the head's logits .* SSDHead",
        ),
        ({'train_dataloader.dataset.type': 'LVISV1Dataset'}, 'LVISV1Dataset'),
    ],
)
def test_invalid_config_error_messages(options, message):
    with pytest.raises(InputError, match=message):
        expand(options)


def test_stock_voc_datasets_are_converted():
    cfg = Config.fromfile(
        MMDET / 'configs/pascal_voc/retinanet_r50_fpn_1x_voc0712.py'
    )
    cfg.continual = Config.fromfile(
        config_path('_base_/voc_scenario.py')
    ).continual
    out = expand_config(cfg)
    assert out.train_dataloader.dataset.times == 3
    dataset = out.train_dataloader.dataset.dataset
    assert dataset.img_dir == [
        f'data/VOCdevkit/VOC{year}/JPEGImages' for year in (2007, 2012)
    ]
    assert 'filter_cfg' not in dataset  # it would hide every small object
    assert out.test_evaluator.metric == '11points'
    assert out.test_evaluator.ann_file == [
        'data/VOCdevkit/VOC2007/ImageSets/Main/test.txt'
    ]


@pytest.mark.parametrize(
    'name',
    sorted(
        {*list_method_names()}
        - {'unchanged', 'rnol', 'branch', 'branch-no-verifier'}
    ),
)
def test_shipped_methods_build(name):
    out = expand_config(
        build_tiny_config(
            '', '', {'continual.step': 1, 'continual.method': name}
        )
    )
    assert 'det' in build_terms(out.model.terms)


def test_joint_training_rejects_per_step_labels():
    with pytest.raises(InputError, match='list every label file'):
        expand(
            {
                'continual.step': 1,
                'continual.method': 'joint',
                'train_dataloader.dataset': dict(
                    ann_file=dict(
                        _delete_=True, per_step=['old.txt', 'new.txt']
                    )
                ),
            }
        )
