import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from branch_helpers import write_dinov2
from helpers import STEPS, build_tiny_config
from hypothesis import settings
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed
from stub_data import write_data

from mmdet_cl.datasets.boards import write_boards
from mmdet_cl.engine import ContinualRunner

settings.register_profile(
    'quick', derandomize=True, deadline=None, max_examples=40, database=None
)
settings.load_profile('quick')


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a GPU')


@pytest.fixture(autouse=True)
def _set_seed_and_scope():
    set_random_seed(0)
    init_default_scope('mmdet')


@pytest.fixture(scope='session')
def boards(tmp_path_factory):
    """Boards for the demo's scenario: 16 in step 0, 8 in step 1, 6 to test."""
    root = tmp_path_factory.mktemp('boards')
    write_boards(root, STEPS, train_sizes=(16, 8), test_size=6)
    return root


@pytest.fixture(scope='session')
def base(boards, tmp_path_factory):
    """A checkpoint of step 0, barely trained."""
    directory = tmp_path_factory.mktemp('base')
    ContinualRunner.from_cfg(build_tiny_config(boards, directory)).train()
    return directory / 'epoch_1.pth'


@pytest.fixture(scope='session')
def dinov2(tmp_path_factory):
    """A directory with small random weights for the verifier's encoder."""
    return write_dinov2(tmp_path_factory.mktemp('dinov2'))


@pytest.fixture(scope='session')
def real_data():
    if not os.environ.get('MMDET_CL_DATA'):
        pytest.skip('MMDET_CL_DATA does not name the directory of real data')
    return Path(os.environ['MMDET_CL_DATA'])


@pytest.fixture(scope='session')
def voc_labels(real_data, tmp_path_factory):
    """VOCdevkit's labels, beside Tiny YOLOv2's detections."""
    directory = tmp_path_factory.mktemp('voc')
    for name in ('voc0712-annotations', 'tiny-yolov2-voc07-test'):
        with tarfile.open(real_data / f'{name}.tar.xz') as archive:
            archive.extractall(directory)
    return directory


@pytest.fixture(scope='session')
def stub_data(tmp_path_factory):
    root = tmp_path_factory.mktemp('stub_data_dir') / 'data'
    write_data(root)
    return root


@pytest.fixture
def stub_data_dir(stub_data, tmp_path, monkeypatch):
    """Change to a directory with stand-ins for the shipped configs' data."""
    shutil.copytree(stub_data.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.delenv('MMDET_CL_DATA', raising=False)
    monkeypatch.chdir(tmp_path)
