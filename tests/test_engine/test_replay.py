"""`auto` under the runner: replay sources, resuming and `browse`."""

import pytest
import torch
from helpers import STEPS, build_tiny_config, write_image, write_voc_directory
from matplotlib.figure import Figure
from mmengine.hooks import Hook
from torch.testing import assert_close

from mmdet_cl import InputError, apis
from mmdet_cl.annotations.replay_sources import read_replay_sources
from mmdet_cl.apis.fingerprints import Fingerprints
from mmdet_cl.config import StepSpec, build_step_config
from mmdet_cl.engine import ContinualRunner


@pytest.fixture
def config(boards, base, tmp_path):
    def build_config(sources=(), **options):
        method = dict(name='auto', terms=dict(replay=dict(sources)))
        step = dict(step=1, previous=str(base), method=method)
        return build_tiny_config(
            boards, tmp_path, dict(options, continual=step)
        )

    return build_config


class Spy(Hook):
    def before_train(self, runner):
        self.sources = runner.model.terms['replay'].sources


def train_and_get_sources(cfg):
    runner, spy = ContinualRunner.from_cfg(cfg), Spy()
    runner.register_hook(spy)
    runner.train()
    return spy.sources


def test_resume_regenerates_identical_replay_data(config, tmp_path):
    options = dict(train_cfg=dict(max_epochs=2), resume=True)
    first = train_and_get_sources(config(**options))['synthesized']
    assert torch.load(tmp_path / 'epoch_1.pth')['term_states'] == {}
    (tmp_path / 'last_checkpoint').write_text(str(tmp_path / 'epoch_1.pth'))
    resumed_batches = train_and_get_sources(config(**options))['synthesized']
    assert_close(
        [x.features for x in resumed_batches],
        [x.features for x in first],
        atol=0,
        rtol=0,
    )


def test_user_images_are_replayed(config, tmp_path):
    write_image(tmp_path / 'photos/2020/a.PNG')
    sample = {'a': [('led', 30, 30, 70, 60), ('later', 1, 1, 9, 9)]}
    sources = dict(
        unlabelled=str(tmp_path / 'photos'),
        old_sample=str(write_voc_directory(tmp_path / 'old', sample)),
    )
    sources = train_and_get_sources(
        config(sources, train_cfg=dict(max_epochs=4))
    )
    labels = {
        name: set(torch.cat([x.boxes.labels for x in batches]).tolist())
        for name, batches in sources.items()
    }
    assert labels == dict(
        unlabelled={0}, old_sample={2}, synthesized={0, 1, 2, 3}
    )


def test_replay_images_are_hashed_by_content(config, tmp_path):
    def compute_hash(directory):
        cfg = config(dict(unlabelled=str(tmp_path / directory))).to_dict()
        spec = StepSpec.from_config(cfg['continual'])
        step_cfg = build_step_config(cfg, spec)
        return Fingerprints().hash_training(spec, step_cfg, data_hash='')

    for directory, side in dict(a=50, moved=50, other=60).items():
        write_image(tmp_path / directory / 'x.jpg', (side, side))
    assert compute_hash('a') == compute_hash('moved') != compute_hash('other')


@pytest.mark.parametrize(
    'key, path, message',
    [
        ('unlabelled', 'nowhere', 'not a directory with images'),
        ('unlabelled', 'hidden', 'not a directory with images'),
        ('old_sample', 'new', 'labels none of the old classes'),
        ('old_sample', 'spelled', "has the class 'LED'"),
    ],
)
def test_invalid_replay_sources_are_rejected(tmp_path, key, path, message):
    write_image(tmp_path / 'hidden/._a.jpg')
    write_voc_directory(tmp_path / 'new', {'a': [('diode', 1, 1, 9, 9)]})
    write_voc_directory(tmp_path / 'spelled', {'a': [('LED', 1, 1, 9, 9)]})
    with pytest.raises(InputError, match=message):
        read_replay_sources({key: tmp_path / path}, STEPS[0])


def test_browse_draws_synthesized_old_classes(config, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(
        Figure, 'savefig', lambda x, *_, **__: figures.append(x)
    )
    apis.browse(config(), count=1, out_dir=tmp_path)
    real, synthesized = (
        [x.get_text() for x in axes.texts] for axes in figures[0].axes[:2]
    )
    assert len(real) == len(synthesized) > 0
    assert set(real) <= set(STEPS[1]) and set(synthesized) <= set(STEPS[0])
