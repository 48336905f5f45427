import builtins
import io
import json
import multiprocessing
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    MMDET,
    STOCK,
    build_model,
    build_stock_config,
    run_distributed,
    run_python,
    save_as_stock,
    write_image,
    write_voc_directory,
)
from mmdet.apis import DetInferencer
from mmdet.datasets import CocoDataset
from mmdet.models import YOLOX
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope

from mmdet_cl import InputError, apis
from mmdet_cl.checkpoints import files as checkpoint_files
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.cli import main
from mmdet_cl.engine import ContinualRunner, plan_addition
from mmdet_cl.utils.errors import InputWarning

COCO = CocoDataset.METAINFO['classes']
OLD = ('cat', 'dog')
# Text that a config or a table must not interpret.
NEW = 'кот "{{fileDirname}}" \'s'
NO_WORKER_OPTIONS = {
    'train_dataloader.num_workers': 0,
    'test_dataloader.num_workers': 0,
}
# Stock MMDetection: loads each result strictly, and runs it.
LOAD_SCRIPT = """
import json, sys, torch
from mmdet.apis import DetInferencer
from mmdet.visualization import get_palette
names = []
for path in sys.argv[2:]:
    inferencer = DetInferencer(f'{path}/config.py', f'{path}/model.pth')
    model = inferencer.model
    saved = torch.load(f'{path}/model.pth', weights_only=True)
    model.load_state_dict(saved['state_dict'], strict=True)
    inferencer(sys.argv[1], return_vis=True, pred_score_thr=0.9)
    classes = model.dataset_meta['classes']
    assert get_palette(model.dataset_meta['palette'], len(classes))[-1]
    names.append(classes)
assert 'mmdet_cl' not in sys.modules
print('\\n' + json.dumps(names))
"""


def write_labels(directory, name='cow', count=3, extra=()):
    """Write narrow images, which stay small at any config's scale."""
    objects = [(name, 20, 2, 60, 11), *extra]
    return write_voc_directory(
        directory, dict.fromkeys(range(count), objects), (320, 12)
    )


def shrink_pipelines(value):
    """Make every size in a config's pipelines small."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key in (
                'scale',
                'img_scale',
                'crop_size',
                'size',
                'random_size_range',
            ):
                value[key] = (128, 128) if item else item
            elif key == 'scales' and isinstance(item[0], tuple):
                value[key] = [(128, 128)]
            elif key == 'border':
                value[key] = (-64, -64)
            else:
                shrink_pipelines(item)
    elif isinstance(value, list | tuple):
        for item in value:
            shrink_pipelines(item)


def scale_running_var(model):
    """Prevent overflow from YOLOX's 0-255 inputs with random weights."""
    for module in model.modules() if type(model) is YOLOX else ():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.running_var *= 4
    return model


def write_user_model(directory, detector_name='gfl', classes=OLD):
    """Write a user's config and checkpoint."""
    cfg = build_stock_config(detector_name)
    cfg.merge_from_dict(NO_WORKER_OPTIONS)
    shrink_pipelines(
        [
            cfg.train_dataloader,
            cfg.test_dataloader,
            cfg.model.data_preprocessor,
        ]
    )
    directory.mkdir()
    cfg.dump(directory / 'config.py')
    model = scale_running_var(build_model(cfg.model, len(classes)))
    return directory / 'config.py', save_as_stock(
        directory / 'old.pth', model, classes
    )


@pytest.fixture(scope='module')
def user_inputs(tmp_path_factory):
    init_default_scope('mmdet')  # it may run before any test has set it
    root = tmp_path_factory.mktemp('user')
    return *write_user_model(root / 'model'), write_labels(root / 'data')


def build_add_config(user_inputs, work_dir, **options):
    config, checkpoint, data = user_inputs
    cfg = Config.fromfile(config)
    cfg.work_dir = str(work_dir)
    cfg.continual = dict(
        add=dict(dict(checkpoint=str(checkpoint), data=str(data)), **options),
        method='auto',
    )
    return cfg


def build_plan(*args, **kwargs):
    return plan_addition(build_add_config(*args, **kwargs))


@pytest.mark.parametrize('method', ['auto', 'branch'])
def test_add_reads_each_input_once(
    method, user_inputs, dinov2, tmp_path, monkeypatch
):
    load = Mock(wraps=checkpoint_files.load_restricted)
    monkeypatch.setattr(checkpoint_files, 'load_restricted', load)
    opened_paths, original_open = [], io.open

    def record_open(file, *args, **kwargs):
        opened_paths.append(str(file))
        return original_open(file, *args, **kwargs)

    monkeypatch.setattr(io, 'open', record_open)
    monkeypatch.setattr(builtins, 'open', record_open)
    verifier = dinov2 if method == 'branch' else None
    apis.add(
        *user_inputs,
        method=method,
        verifier=verifier,
        epochs=1,
        work_dir=tmp_path,
    )
    assert load.call_count == 1
    assert load.call_args.args == (user_inputs[1].read_bytes(),)
    assert [
        opened_paths.count(str(x)) for x in user_inputs[2].glob('*.xml')
    ] == [1] * 3


def test_unlabelled_images_bypass_empty_image_filter(tmp_path):
    config, checkpoint = write_user_model(tmp_path / 'model', 'rtmdet')
    write_image(tmp_path / 'photos/a.jpg')
    summary = apis.add(
        config,
        checkpoint,
        write_labels(tmp_path / 'data', 'ox', extra=[('Cat', 70, 2, 99, 11)]),
        unlabelled=tmp_path / 'photos',
        old_sample=write_labels(tmp_path / 'old', 'Cat'),
        rename=dict(Cat='cat'),
        method='auto',
        epochs=3,
        work_dir=tmp_path / 'out',
    )
    assert (summary['method'], summary['new_classes']) == ('auto', ['ox'])
    assert summary['retention']['status'] in ('unmeasured', 'damaged')
    assert 'NOT MEASURED' in (tmp_path / 'out/report.html').read_text()


def test_unlabelled_option_sets_replay_source(user_inputs, tmp_path):
    spec = build_plan(user_inputs, tmp_path, unlabelled='photos').spec
    assert spec.method.name == 'auto'
    assert spec.replay_sources['unlabelled'] == 'photos'
    with pytest.raises(InputError, match='not accept old_sample'):
        apis.add(*user_inputs, method='erd', old_sample='x', work_dir=tmp_path)


def read_files(*directories):
    return {
        p: p.read_bytes()
        for f in directories
        for p in f.rglob('*')
        if p.is_file()
    }


def check_in_stock_mmdet(data, expected):
    output = run_python('-c', LOAD_SCRIPT, data / '0.jpg', *expected)
    assert json.loads(output.splitlines()[-1]) == list(expected.values())


@pytest.mark.slow
def test_exported_models_load_in_stock_mmdet(tmp_path):
    data = write_labels(tmp_path / 'data', NEW)
    expected = {}
    for detector_name in STOCK:
        inputs = write_user_model(tmp_path / detector_name, detector_name)
        apis.add(
            *inputs,
            data,
            method='auto',
            epochs=1,
            work_dir=tmp_path / f'{detector_name}-new',
        )
        expected[tmp_path / f'{detector_name}-new'] = [*OLD, NEW]
    check_in_stock_mmdet(data, expected)


@pytest.mark.slow
def test_branch_supports_each_detector(dinov2, tmp_path):
    data = write_labels(tmp_path / 'data', NEW)
    for detector_name in STOCK:
        summary = apis.add(
            *write_user_model(tmp_path / detector_name, detector_name),
            data,
            verifier=dinov2,
            epochs=1,
            work_dir=tmp_path / f'{detector_name}-new',
        )
        inferencer = DetInferencer(summary['config'], summary['checkpoint'])
        weights = read_checkpoint(summary['checkpoint']).weights
        inferencer.model.load_state_dict(weights, strict=True)
        assert inferencer(str(data / '0.jpg'))['predictions']
        assert inferencer.model.dataset_meta['classes'] == (*OLD, NEW)


@pytest.mark.slow
def test_add_extends_stock_coco_configs(tmp_path):
    data = write_labels(tmp_path / 'data', NEW)
    expected = {}
    for path in (
        'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
        'yolox/yolox_nano_8xb8-300e_coco.py',
        'retinanet/retinanet_r18_fpn_1x_coco.py',
        'centernet/centernet_r18_8xb16-crop512-140e_coco.py',
    ):
        config = MMDET / 'configs' / path
        model = scale_running_var(MODELS.build(Config.fromfile(config).model))
        checkpoint = save_as_stock(tmp_path / 'coco.pth', model, COCO)
        directory = tmp_path / config.stem
        apis.add(
            config,
            checkpoint,
            data,
            method='auto',
            epochs=1,
            work_dir=directory,
        )
        assert not multiprocessing.active_children()
        expected[directory] = [*COCO, NEW]
    check_in_stock_mmdet(data, expected)


def test_cli_add_reuses_results_and_chains(user_inputs, tmp_path, capsys):
    config, checkpoint, data = user_inputs
    before = read_files(config.parent, data)
    first = [
        'add',
        config,
        checkpoint,
        data,
        '--epochs',
        2,
        '--method',
        'auto',
    ]
    first = [*map(str, first), '--work-dir', str(tmp_path / '1')]
    assert main(first) == 0
    out, err = capsys.readouterr()
    assert "Adding 'cow' to 2 classes" in err and 'New: cow' in out
    assert read_files(config.parent, data) == before

    # A rerun with another threshold does not retrain.
    weights = read_checkpoint(tmp_path / '1/model.pth').weights
    (last,) = (tmp_path / '1').glob('train-*/epoch_2.pth')
    saved = last.stat().st_mtime_ns
    assert main([*first, '--score-thr', '0.05', '--json']) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary['train_images'], summary['val_images']) == (2, 1)
    assert summary['score_thr'] == 0.05 and summary['old_before'] is None
    assert len(list((tmp_path / '1').glob('train-*'))) == 1
    assert last.stat().st_mtime_ns == saved
    rerun_weights = read_checkpoint(summary['checkpoint']).weights
    assert all(
        torch.equal(rerun_weights[key], weights[key]) for key in weights
    )

    mixed_labels = write_labels(
        tmp_path / 'more', 'hen', extra=[('Cat', 90, 1, 150, 10)]
    )
    second = apis.add(
        summary['config'],
        summary['checkpoint'],
        mixed_labels,
        rename={'Cat': 'cat'},
        method='auto',
        epochs=1,
        work_dir=tmp_path / '2',
    )
    assert read_checkpoint(second['checkpoint']).classes == (
        *OLD,
        'cow',
        'hen',
    )
    assert list(second['old_after']['classes']) == ['cat']
    history = Config.fromfile(second['config']).addition_history
    files = sorted((tmp_path / '2/add_inputs').glob('train-*'))
    assert sorted(Path(x['train']) for x in history) == files
    boxes = json.loads(Path(history[1]['train']).read_text())['annotations']
    assert {box['category_id'] for box in boxes} == {1, 4}


@pytest.mark.slow
def test_continual_add_runs_under_stock_train_script(user_inputs, tmp_path):
    config, checkpoint, data = user_inputs
    child = tmp_path / 'child.py'
    child.write_text(
        f'_base_ = {str(config)!r}\n'
        "custom_imports = dict(imports=['mmdet_cl'])\n"
        "runner_type = 'ContinualRunner'\n"
        "load_from = 'gone.pth'\n"
        f'continual = dict(add=dict(checkpoint={str(checkpoint)!r}, '
        f'data={str(data)!r}, epochs=1), method="auto")\n'
    )
    directory = tmp_path / 'out'
    log = run_python(MMDET / 'tools/train.py', child, '--work-dir', directory)
    assert 'New: cow' in log
    assert 'mmdet_cl' not in (directory / 'config.py').read_text().replace(
        str(tmp_path), ''
    )
    log = run_python(
        MMDET / 'tools/test.py',
        *(
            directory / 'config.py',
            directory / 'model.pth',
            '--work-dir',
            tmp_path / 'test',
        ),
    )
    assert 'cow_precision' in log


def test_add_preserves_batch_norm_statistics(tmp_path):
    config, checkpoint = write_user_model(tmp_path / 'model', 'rtmdet')
    summary = apis.add(
        config,
        checkpoint,
        write_labels(tmp_path / 'data'),
        method='auto',
        epochs=1,
        work_dir=tmp_path / 'out',
    )
    old, new = (
        read_checkpoint(p).weights for p in (checkpoint, summary['checkpoint'])
    )
    key = 'neck.reduce_layers.0.bn'
    assert torch.equal(new[f'{key}.running_mean'], old[f'{key}.running_mean'])
    assert not torch.equal(new[f'{key}.bias'], old[f'{key}.bias'])


def test_add_activates_reserved_nodes_and_keeps_capacity(tmp_path):
    config, _ = write_user_model(tmp_path / 'model', 'faster-rcnn')
    cfg = Config.fromfile(config)
    head = cfg.model.roi_head.bbox_head
    head.update(type='ReservedShared2FCBBoxHead', capacity=5)
    checkpoint = save_as_stock(
        tmp_path / 'old.pth', build_model(cfg.model, 2), OLD
    )
    del head.capacity
    summary = apis.add(
        cfg,
        checkpoint,
        write_labels(tmp_path / 'data'),
        method='auto',
        epochs=1,
        work_dir=tmp_path / 'out',
    )
    weights = read_checkpoint(summary['checkpoint']).weights
    assert weights['roi_head.bbox_head.active_rows'] == 3
    assert len(weights['roi_head.bbox_head.fc_cls.bias']) == 6
    assert Config.fromfile(summary['config']).custom_imports.imports == [
        'mmdet_cl'
    ]


def test_old_classes_option_supplies_missing_names(user_inputs, tmp_path):
    weights_only_path = tmp_path / 'bare.pth'
    torch.save(read_checkpoint(user_inputs[1]).weights, weights_only_path)
    with pytest.raises(InputError, match='bare.pth .*--old-classes'):
        build_plan(
            user_inputs, tmp_path / 'out', checkpoint=str(weights_only_path)
        )
    with pytest.raises(InputError, match='for 3 class names'):
        build_plan(
            user_inputs,
            tmp_path / 'out',
            checkpoint=str(weights_only_path),
            old_classes=list('abc'),
        )
    assert not (tmp_path / 'out').exists()
    cfg = build_add_config(
        user_inputs,
        tmp_path / 'out',
        checkpoint=str(weights_only_path),
        old_classes=['y', 'x'],
        epochs=1,
    )
    ContinualRunner.from_cfg(cfg).train()
    assert read_checkpoint(tmp_path / 'out/model.pth').classes == (
        'y',
        'x',
        'cow',
    )


def test_unnamed_outputs_are_truncated(user_inputs, tmp_path):
    model = build_model(Config.fromfile(user_inputs[0]).model, 80)
    oversized_path = save_as_stock(tmp_path / 'wide.pth', model, OLD)
    with pytest.warns(InputWarning, match='more outputs than its 2 classes'):
        spec = build_plan(
            user_inputs, tmp_path / 'out', checkpoint=str(oversized_path)
        ).spec
    weights = read_checkpoint(spec.previous).weights
    assert torch.equal(
        weights['bbox_head.gfl_cls.bias'], model.bbox_head.gfl_cls.bias[:2]
    )


def test_evaluation_with_training_config_loads_checkpoint(
    user_inputs, tmp_path
):
    cfg = build_add_config(user_inputs, tmp_path / 'out')
    cfg.load_from = str(tmp_path / 'absent.pth')
    with pytest.raises(InputError, match='absent.pth'):
        ContinualRunner.from_cfg(cfg).test()


@pytest.mark.parametrize('processes, epochs', [('1', 60), ('5', 300)])
def test_schedule_has_300_iterations_per_rank(
    user_inputs, tmp_path, monkeypatch, processes, epochs
):
    monkeypatch.setenv('WORLD_SIZE', processes)
    data = write_labels(tmp_path / 'train', count=10)
    cfg = Config(
        build_plan(
            user_inputs,
            tmp_path / 'out',
            data=str(data),
            val=str(user_inputs[2]),
        ).training_config
    )
    assert cfg.train_dataloader.batch_size == 2
    assert cfg.train_cfg.max_epochs == epochs


@pytest.mark.parametrize('method', ['auto', 'branch'])
@pytest.mark.slow
def test_distributed_add(method, dinov2, tmp_path):
    config, checkpoint = write_user_model(tmp_path / 'model', 'rtmdet')
    output = run_distributed(
        *(
            '-m',
            'mmdet_cl',
            'add',
            config,
            checkpoint,
            write_labels(tmp_path / 'data', count=5),
        ),
        *('--epochs', 2, '--work-dir', tmp_path / 'out', '--json'),
        *('--method', method),
        *(('--verifier', dinov2) if method == 'branch' else ()),
    )
    summary = json.loads(output)
    assert (summary['val_images'], summary['new']['objects']) == (1, 1)
    assert read_checkpoint(summary['checkpoint']).classes == (*OLD, 'cow')


def test_training_set_includes_empty_images(user_inputs, tmp_path):
    data = write_labels(tmp_path / 'train')
    write_voc_directory(data, dict(empty=[]))
    cfg = build_add_config(
        user_inputs, tmp_path / 'out', data=str(data), val=str(user_inputs[2])
    )
    assert len(ContinualRunner.from_cfg(cfg).train_dataloader.dataset) == 4


def test_copies_of_training_images_are_not_tested(user_inputs, tmp_path):
    val = write_labels(tmp_path / 'val')
    shutil.copy(user_inputs[2] / '0.jpg', val / '1.jpg')
    with pytest.warns(InputWarning, match='1 of the images'):
        plan = build_plan(user_inputs, tmp_path / 'out', val=str(val))
    assert plan.report_hook['header']['val_images'] == 2
    with pytest.raises(InputError, match='All 3 validation images'):
        build_plan(user_inputs, tmp_path / 'out', val=str(user_inputs[2]))


def test_similar_class_name_warns(user_inputs, tmp_path):
    data = write_labels(tmp_path / 'data', 'platelets', count=6)
    write_voc_directory(data, dict(typo=[('platelet', 1, 1, 9, 9)]))
    with pytest.warns(
        InputWarning, match="'platelet' .* typo for 'platelets'"
    ):
        build_plan(user_inputs, tmp_path / 'out', data=str(data))


def truncate_image(directory):
    path = write_image(directory / '1.jpg', (320, 240))
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    'corrupt, options, message',
    [
        (
            lambda d: write_labels(d, 'Dog'),
            {},
            "'Dog', and the model 'dog'.*--rename",
        ),
        (lambda d: write_labels(d, 'dog'), {}, 'learns only new classes'),
        (
            lambda d: (d / '1.jpg').unlink(),
            {},
            '1 of 3 images are missing.*1.jpg',
        ),
        (truncate_image, {}, '1.jpg: cannot read an image.*truncated'),
        (lambda d: [(d / f'{i}.xml').unlink() for i in (0, 1)], {}, 'too few'),
        (
            None,
            dict(rename={'cows': 'ox'}),
            "no class 'cows'.*Did you mean 'cow'",
        ),
        (None, dict(epoch=3), "Did you mean 'epochs'"),
        (None, dict(epochs=0), 'epochs must be at least 1'),
        (None, dict(score_thr=30), r'score_thr must be in \[0, 1\], got 30'),
    ],
)
def test_invalid_inputs_raise_before_writing(
    user_inputs, tmp_path, corrupt, options, message
):
    data = Path(shutil.copytree(user_inputs[2], tmp_path / 'data'))
    if corrupt:
        corrupt(data)
    with pytest.raises(InputError, match=message):
        build_plan(user_inputs, tmp_path / 'out', data=str(data), **options)
    assert not (tmp_path / 'out').exists()


def test_user_files_are_not_overwritten(user_inputs, tmp_path):
    for directory in (user_inputs[0].parent, user_inputs[2]):
        with pytest.raises(InputError, match='holds an input'):
            apis.add(*user_inputs, work_dir=directory)
    (tmp_path / 'config.py').touch()
    (tmp_path / 'epoch_12.pth').touch()
    with pytest.raises(InputError, match="holds 'config.py', 'epoch_12.pth'"):
        apis.add(*user_inputs, work_dir=tmp_path)


@pytest.mark.parametrize(
    'options, message',
    [
        (dict(method='joint'), 'does not train the given model'),
        (
            dict(cfg_options={'optim_wrapper.optimizer.lr': 1}),
            'Use its own options',
        ),
        (
            dict(
                method='auto', cfg_options={'model.bbox_head.type': 'TOODHead'}
            ),
            'Cannot build what the config describes',
        ),
        (
            dict(cfg_options={'model.backbone.depth': 34}),
            'a different architecture',
        ),
        (dict(method='auto', lr=1e30, epochs=3), 'diverged'),
        (dict(method='branch-no-verifier', lr=1e30, epochs=3), 'diverged'),
    ],
)
def test_invalid_options_are_rejected(user_inputs, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        apis.add(*user_inputs, work_dir=tmp_path, **options)
    assert not (tmp_path / 'model.pth').exists()


def test_branch_needs_no_adapter(dinov2, tmp_path):
    cfg = Config.fromfile(MMDET / 'configs/fsaf/fsaf_r50_fpn_1x_coco.py')
    cfg.model.backbone.update(depth=18, base_channels=8, stem_channels=8)
    cfg.model.neck.update(in_channels=[8, 16, 32, 64], out_channels=16)
    cfg.model.bbox_head.update(in_channels=16, feat_channels=16)
    model = MODELS.build(cfg.model)
    summary = apis.add(
        cfg,
        save_as_stock(tmp_path / 'old.pth', model, COCO),
        write_labels(tmp_path / 'data', 'ox'),
        verifier=dinov2,
        epochs=1,
        work_dir=tmp_path / 'out',
        cfg_options=NO_WORKER_OPTIONS,
    )
    weights = read_checkpoint(summary['checkpoint']).weights
    assert len(weights['branches.0.detector.bbox_head.retina_cls.bias']) == 1
