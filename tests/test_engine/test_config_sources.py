"""Configs and checkpoints as users name and write them."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from helpers import MMDET, build_tiny_config
from mmengine.config import Config

from mmdet_cl import InputError
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.config import expand_config, load_config
from mmdet_cl.engine import ContinualRunner
from mmdet_cl.engine.addition.options import AddClassesOptions
from mmdet_cl.engine.addition.schedule import ScheduleDefaults, build_schedule
from mmdet_cl.utils.config_dicts import iterate_dicts

RTMDET = 'rtmdet/rtmdet_tiny_8xb32-300e_coco'
PURE_PYTHON = """
from mmcv.ops import RoIAlign, nms
from mmcv.transforms import LoadImageFromFile, RandomResize
from mmcv.transforms import Resize as PlainResize
from mmdet.datasets.transforms import Resize
from mmdet.models import FasterRCNN
from mmengine.dataset import DefaultSampler
from torch.nn import BatchNorm2d
from torch.optim import SGD

default_scope = None
types = [
    dict(type=x)
    for x in (
        FasterRCNN, LoadImageFromFile, Resize, DefaultSampler, SGD,
        BatchNorm2d, RoIAlign, nms,
    )
]
resize = dict(type=RandomResize, resize_type=Resize)
shadowed = dict(type=PlainResize)
scoped = dict(type='mmdet.ResNet')
"""


@pytest.mark.parametrize(
    'name, path',
    [
        ('rtmdet_tiny_8xb32-300e_coco', RTMDET),
        ('RTMDet-T', RTMDET),
        (f'mmdet::{RTMDET}.py', RTMDET),
        (
            'mask-rcnn_regnetx-3.2GF_fpn_1x_coco',
            'regnet/mask-rcnn_regnetx-3.2GF_fpn_1x_coco',
        ),
    ],
)
def test_zoo_names(name, path):
    assert load_config(name).filename == str(MMDET / 'configs' / f'{path}.py')


@pytest.mark.parametrize(
    'name, message',
    [
        ('rtmdet_tiny_8xb32_coco', "mean 'rtmdet_tiny_8xb32-300e_coco'"),
        (f'mmdet::{RTMDET}2.py', f"mean '{RTMDET}.py'"),
        ('rtmdet_tiny_8xb32-300e_coco.py', r'no such config\.$'),
    ],
)
def test_unknown_zoo_names(name, message):
    with pytest.raises(InputError, match=message):
        load_config(name)


def test_local_file_precedes_the_zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'rtmdet_tiny_8xb32-300e_coco.py').write_text('a = 1')
    assert load_config('rtmdet_tiny_8xb32-300e_coco.py').to_dict() == {'a': 1}


@pytest.mark.parametrize('is_dumped', [False, True])
def test_pure_python_config_gets_registered_names(tmp_path, is_dumped):
    path = tmp_path / 'config.py'
    path.write_text(PURE_PYTHON)
    if is_dumped:
        Config.fromfile(path).dump(path)
    cfg = load_config(path)
    assert cfg.default_scope == 'mmdet'
    assert [x.type for x in cfg.types] == [
        'FasterRCNN', 'LoadImageFromFile', 'Resize', 'DefaultSampler', 'SGD',
        'BN', 'RoIAlign', 'nms',
    ]  # fmt: skip
    assert cfg.resize == dict(type='RandomResize', resize_type='Resize')
    assert cfg.shadowed.type == 'mmcv.transforms.Resize'  # not mmdet's
    assert cfg.scoped.type == 'mmdet.ResNet'


def test_import_paths_are_kept_in_another_scope():
    content = dict(model=dict(type='mmdet.models.FasterRCNN'))
    cfg = load_config(Config(content))
    assert (cfg.model.type, cfg.default_scope) == ('FasterRCNN', 'mmdet')
    content['default_scope'] = 'mmyolo'
    assert load_config(Config(content)).to_dict() == content


def test_single_process_settings():
    cfg = load_config(
        'mmdet::strong_baselines/'
        'mask-rcnn_r50_fpn_rpn-2conv_4conv1fc_syncbn-all_lsj-100e_coco.py',
        {'train_dataloader.num_workers': 0},
    )
    assert cfg.model.roi_head.mask_head.norm_cfg.type == 'SyncBN'
    assert not cfg.train_dataloader.persistent_workers
    assert cfg.test_dataloader.persistent_workers


@pytest.mark.parametrize(
    'name',
    [
        'faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco',
        'detectors/detectors_cascade-rcnn_r50_1x_coco',
    ],
)
def test_later_step_downloads_no_nested_weights(name):
    cfg = load_config(f'mmdet::{name}')
    cfg.continual = dict(
        scenario=dict(steps=[['a'], ['b']]),
        step=1,
        method='finetune',
        previous='old.pth',
    )
    assert str(cfg.model).count('://') == 2
    model = expand_config(cfg).model
    assert not any('://' in str(x.values()) for x in iterate_dicts(model))


def test_add_keeps_gradient_clipping():
    cfg = load_config('mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py').to_dict()
    options = AddClassesOptions.from_config(dict(checkpoint='a', data='b'))
    schedule = build_schedule(cfg, options, 10, ScheduleDefaults({}))
    clip_grad = schedule['optim_wrapper']['clip_grad']
    assert clip_grad == dict(max_norm=0.1, norm_type=2)


def test_class_name_stays_text_in_dumped_configs(boards, tmp_path):
    name = '{{ fileDirname }} {{$HOME:x}} {{_base_.a}}'
    cfg = build_tiny_config(boards, tmp_path)
    cfg.continual.scenario = dict(steps=[['chip', name], ['led']])
    # mmengine would reuse an earlier test's visualizer of the same name.
    cfg.visualizer = dict(cfg.get('visualizer') or {}, name=tmp_path.name)
    ContinualRunner.from_cfg(cfg)
    paths = list(tmp_path.rglob('*.py'))
    assert len(paths) == 2  # the runner's and the visualizer's
    for path in paths:
        dataset = Config.fromfile(path).train_dataloader.dataset
        assert name in dataset.scenario['classes']


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve ``files`` on localhost, with an empty download cache."""
    monkeypatch.setattr(torch.hub, 'get_dir', lambda: str(tmp_path))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    monkeypatch.setattr('urllib.request._opener', None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            content = server.files.get(self.path)
            self.send_response(404 if content is None else 200)
            self.send_header(
                'Content-Length', server.size or len(content or '')
            )
            self.end_headers()
            self.wfile.write(content or b'')

    with HTTPServer(('127.0.0.1', 0), Handler) as server:
        server.files, server.requests, server.size = {}, [], None
        server.url = f'http://127.0.0.1:{server.server_port}'
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def serialize_checkpoint(value, **meta):
    content = io.BytesIO()
    meta['dataset_meta'] = dict(classes=['a'])
    torch.save(
        dict(state_dict=dict(x=torch.tensor(value)), meta=meta), content
    )
    return content.getvalue()


def test_urls_are_cached_separately(server):
    paths = '/1/model.pth', '/2/model.pth', '/2/model.pth?v=3'
    server.files = {x: serialize_checkpoint(i) for i, x in enumerate(paths)}
    for value, path in [*enumerate(paths)] * 2:
        checkpoint = read_checkpoint(server.url + path)
        assert checkpoint.weights['x'] == value
        assert read_checkpoint(checkpoint.path).sha256 == checkpoint.sha256
    assert server.requests == list(paths)


def test_zoo_file_shares_the_cache_of_mmdet(server, tmp_path):
    server.files['/v3/net_1x-78e30dcc.pth'] = serialize_checkpoint(1)
    path = read_checkpoint(f'{server.url}/v3/net_1x-78e30dcc.pth').path
    assert path == str(tmp_path / 'checkpoints/net_1x-78e30dcc.pth')


@pytest.mark.parametrize(
    'content, size, message',
    [
        (None, None, 'Cannot download .*model.pth: HTTP Error 404'),
        (b'<html>Sign in</html>', None, 'model.pth is truncated or is not'),
        (serialize_checkpoint(1)[:500], 1500, 'model.pth is truncated'),
        (serialize_checkpoint(1, hook=print), None, 'could run code'),
        (b'PK', 2**33, 'limit of 4 GiB'),
    ],
    ids=['missing', 'html', 'truncated', 'unsafe', 'too-large'],
)
def test_failed_download_is_not_cached(server, content, size, message):
    server.files['/model.pth'], server.size = content, size
    with pytest.raises(InputError, match=message):
        read_checkpoint(f'{server.url}/model.pth')
    server.files['/model.pth'], server.size = serialize_checkpoint(7), None
    assert read_checkpoint(f'{server.url}/model.pth').weights['x'] == 7
