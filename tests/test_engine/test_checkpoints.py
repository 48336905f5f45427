import io
import os
import pickle
import tarfile
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import save_as_stock

from mmdet_cl import InputError
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.checkpoints.files import load_checkpoint

WEIGHTS = dict(
    weight=torch.arange(6.0).view(2, 3).T, bias=torch.ones(2).half()
)
parametrize_zipped = pytest.mark.parametrize('zipped', [True, False])


class PickledCall:
    def __init__(self, function, *args):
        self.call = function, args

    def __call__(self):
        raise AssertionError('pickle only asks that it be callable')

    def __reduce__(self):
        return self.call


def save_checkpoint(tmp_path, data, zipped=True):
    torch.save(data, tmp_path / 'a.pth', _use_new_zipfile_serialization=zipped)
    return tmp_path / 'a.pth'


def test_stock_checkpoint_loads(tmp_path):
    model = torch.nn.Linear(2, 2)
    path = save_as_stock(tmp_path / 'a.pth', model, ['b', 'a'])
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    checkpoint = read_checkpoint(path)
    assert checkpoint.classes == ('b', 'a')
    torch.testing.assert_close(checkpoint.weights, dict(model.state_dict()))


@parametrize_zipped
@pytest.mark.parametrize(
    'meta',
    [
        dict(CLASSES=('é', 'b')),
        dict(dataset_meta=dict(CLASSES=['e\u0301', ' b'])),
        dict(dataset_meta=[dict(classes=('é', 'b'), year=y) for y in (7, 12)]),
    ],
)
def test_mmdet_checkpoint_layouts_load(tmp_path, meta, zipped):
    weights = {f'module.{key}': value for key, value in WEIGHTS.items()}
    weights['data_preprocessor.mean'] = torch.zeros(3, 1, 1)
    weights['ema_weight'] = torch.zeros(3, 2)
    data = dict(meta=meta, state_dict=weights, ema_state_dict=dict(steps=1))
    checkpoint = read_checkpoint(save_checkpoint(tmp_path, data, zipped))
    assert checkpoint.classes == ('é', 'b')
    torch.testing.assert_close(checkpoint.weights, WEIGHTS)


@parametrize_zipped
def test_pickled_call_is_rejected(tmp_path, zipped):
    data = dict(
        state_dict=WEIGHTS, meta=PickledCall(os.mkdir, str(tmp_path / 'ran'))
    )
    with pytest.raises(InputError, match='a.pth .*could run code.*mkdir'):
        read_checkpoint(save_checkpoint(tmp_path, data, zipped), 'ab')
    assert not (tmp_path / 'ran').exists()


def test_stubbed_globals_are_not_called(tmp_path):
    marker_path = tmp_path / 'ran'
    touch = PickledCall(PickledCall(getattr, marker_path, 'touch'))
    data = dict(
        state_dict=WEIGHTS,
        a=touch,
        b=PickledCall(torch.save, 1, str(marker_path)),
    )
    assert (
        read_checkpoint(save_checkpoint(tmp_path, data), 'ab').weights.keys()
        == WEIGHTS.keys()
    )
    assert not marker_path.exists()
    pickle.loads(pickle.dumps(touch))
    assert marker_path.exists()


def test_torchscript_and_archives_are_rejected(tmp_path):
    path = tmp_path / 'a.pth'
    with zipfile.ZipFile(path, 'w') as archive:
        archive.writestr('a/constants.pkl', b'')
    with pytest.raises(InputError, match='TorchScript'):
        read_checkpoint(path)
    with tarfile.open(path, 'w') as archive:
        archive.addfile(tarfile.TarInfo('storages'), io.BytesIO())
    with pytest.raises(InputError, match='not a checkpoint'):
        read_checkpoint(path)


@pytest.mark.parametrize(
    'data', [[1], dict(model=WEIGHTS), dict(state_dict={})]
)
def test_file_without_weights_is_rejected(tmp_path, data):
    with pytest.raises(InputError, match='no `state_dict`'):
        read_checkpoint(save_checkpoint(tmp_path, data), 'ab')


def test_stock_scheduler_milestones_are_preserved(tmp_path):
    state = dict(milestones=Counter([8, 11]), seed=np.int64(1))
    path = save_checkpoint(
        tmp_path, dict(state_dict=WEIGHTS, param_schedulers=[state])
    )
    assert load_checkpoint(path)[0]['param_schedulers'] == [
        dict(milestones={8: 1, 11: 1})
    ]
