"""darknet's files, against outputs recorded from OpenCV 4's reader."""

import struct

import pytest
import torch
from mmdet.registry import MODELS
from reference_cases import HEADER, load_reference, make_image, write_darknet

from mmdet_cl import InputError, apis
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.config import expand_config, load_config

CONFIG = 'yolo/yolov2_darknet19_1xb64-ms-320-608-80k_voc0712.py'
NARROW_OPTIONS = {
    'model.backbone.base_channels': 4,
    'model.neck': dict(
        in_channels=(64, 128), out_channels=128, fine_channels=8
    ),
    'model.bbox_head.in_channels': 128,
}
# OpenCV 4.10's outputs for the narrow network: every 149th, of 750.
OPENCV_OUTPUTS = [0.7673, -0.4125, 0.6884, -0.4536, -0.9829, -1.6575]


@torch.no_grad()
def import_and_forward(weights, options):
    path = apis.import_darknet(
        CONFIG, weights, weights.with_suffix('.pth'), options
    )
    model = MODELS.build(expand_config(load_config(CONFIG, options)).model)
    model.load_state_dict(read_checkpoint(path).weights)
    model.eval()
    outputs = model(torch.tensor(make_image()))
    cls, reg, obj = (x.unflatten(1, (5, -1)) for (x,) in outputs)
    return torch.cat([reg, obj, cls], dim=2).numpy().ravel()


@pytest.mark.parametrize(
    'header', [HEADER, struct.pack('<4i', 0, 1, 0, 32013312)], ids=['8', '4']
)
def test_narrow_network_matches_opencv(header, tmp_path):
    actual = import_and_forward(
        write_darknet(tmp_path, 8, header), NARROW_OPTIONS
    )
    assert actual[::149] == pytest.approx(OPENCV_OUTPUTS, abs=1e-3)
    checkpoint = read_checkpoint(tmp_path / 'net.pth')
    assert checkpoint.weights['bbox_head.seen'] == 32013312
    assert checkpoint.classes[::19] == ('aeroplane', 'tvmonitor')


def test_full_network_matches_opencv(tmp_path):
    actual = import_and_forward(write_darknet(tmp_path, 1), {})
    assert actual.std() > 0.1
    expected = load_reference('opencv')['yolov2']
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    'classes, count', [(20, '50,676,061'), (80, '50,983,561')]
)
def test_parameter_counts_match_published_files(classes, count, tmp_path):
    path = tmp_path / 'short.weights'
    path.write_bytes(HEADER + bytes(40))
    scenario = dict(steps=classes, classes=[f'c{i}' for i in range(classes)])
    with pytest.raises(
        InputError, match=f'holds 10 values.* {count}, .* alone 19,831,776'
    ):
        apis.import_darknet(
            CONFIG, path, tmp_path / 'a.pth', {'continual.scenario': scenario}
        )


@pytest.mark.parametrize('num_bytes', [0, 7, 14, -4, -1])
def test_truncated_file_is_rejected(num_bytes, tmp_path):
    path = write_darknet(tmp_path, 8)
    path.write_bytes(path.read_bytes()[:num_bytes])
    with pytest.raises(InputError, match='truncated'):
        apis.import_darknet(CONFIG, path, tmp_path / 'a.pth', NARROW_OPTIONS)
    assert not (tmp_path / 'a.pth').exists()


def test_backbone_only_file_initialises_detector(tmp_path):
    path = write_darknet(tmp_path, 8)
    full = apis.import_darknet(
        CONFIG, path, tmp_path / 'full.pth', NARROW_OPTIONS
    )
    weights = read_checkpoint(full).weights
    keys = [k for k in weights if 'backbone' in k and 'batches' not in k]
    count = sum(weights[key].numel() for key in keys)
    path.write_bytes(path.read_bytes()[: len(HEADER) + 4 * count])
    backbone_path = apis.import_darknet(
        CONFIG, path, tmp_path / 'backbone_path.pth', NARROW_OPTIONS
    )
    cfg = expand_config(load_config(CONFIG, NARROW_OPTIONS)).model
    cfg.backbone.init_cfg = dict(
        type='Pretrained', checkpoint=str(backbone_path), prefix='backbone.'
    )
    model = MODELS.build(cfg)
    model.init_weights()
    assert all(torch.equal(model.state_dict()[k], weights[k]) for k in keys)


def test_tree_rows_are_matched_by_node(tmp_path):
    path = write_darknet(tmp_path, 8)
    (tmp_path / 'a.tree').write_text(
        ''.join(f'n{i} {i // 4 - 1}\n' for i in range(20))
    )
    options = NARROW_OPTIONS | {
        'continual.scenario': dict(steps=2, classes=['n17', 'n6']),
        'model.bbox_head.tree': dict(file=str(tmp_path / 'a.tree')),
    }
    with pytest.raises(InputError, match='prune=False'):
        import_and_forward(path, options)
    options['model.bbox_head.tree']['prune'] = False
    flat, tree = (
        import_and_forward(path, x).reshape(5, 25, 6)
        for x in (NARROW_OPTIONS, options)
    )
    assert tree[:, 5:8] == pytest.approx(flat[:, [22, 11, 5]], abs=1e-5)
