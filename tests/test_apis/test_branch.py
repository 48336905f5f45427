"""The method `branch` through `add`, `run` and mmdet's own tools."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from branch_helpers import make_dinov2_weights
from helpers import (
    MMDET,
    STEPS,
    build_tiny_config,
    run_distributed,
    run_python,
    write_image,
)
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config
from safetensors.torch import save_file
from torch.testing import assert_close

from mmdet_cl import InputError, Scenario, apis
from mmdet_cl.annotations import preparation, read_annotations, select_step
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.cli import main
from mmdet_cl.engine import ContinualRunner

PREDICT_OFFLINE = """
import sys
from mmdet.apis import DetInferencer
inferencer = DetInferencer(f'{sys.argv[1]}/config.py', f'{sys.argv[1]}/model.pth')
inferencer(sys.argv[2], return_vis=True)
assert 'huggingface_hub' not in sys.modules
print('\\n' + ' '.join(inferencer.model.dataset_meta['classes']))
"""  # noqa: E501


def write_labels(boards, directory, names, step=1):
    """Write the training images of `step`, with only `names` labelled."""
    annotations = read_annotations(boards / 'ImageSets/Main/train.txt')
    images = select_step(
        annotations, Scenario(STEPS, protocol='disjoint-latest'), step
    )
    return preparation.write_coco(directory, 'labels', images, names)


@pytest.fixture
def inputs(boards, base, tmp_path):
    """Return the config, checkpoint and labels of the first new class."""
    config = tmp_path / 'config.py'
    build_tiny_config(boards, tmp_path).dump(config)
    return config, base, write_labels(boards, tmp_path / 'data', ['crystal'])


def get_branch_options(dinov2, **options):
    verifier = dict(checkpoint=str(dinov2))
    return dict(name='branch', branch=dict(options, verifier=verifier))


def select_weights(path, prefix):
    weights = read_checkpoint(path).weights
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in weights.items()
        if key.startswith(prefix)
    }


def test_consecutive_additions_preserve_weights(
    inputs, boards, dinov2, tmp_path, capsys
):
    encoder = shutil.copytree(dinov2, tmp_path / 'encoder')
    options = ['--epochs', 1, '--verifier', encoder, '--work-dir']
    assert main([*map(str, ['add', *inputs, *options, tmp_path / '1'])]) == 0
    out, err = capsys.readouterr()
    assert err.startswith('Loading') and 'with branch' in err
    assert 'New: crystal' in out
    # The second step takes the encoder from the first one's checkpoint.
    shutil.rmtree(encoder)
    summary = apis.add(
        tmp_path / '1/config.py',
        tmp_path / '1/model.pth',
        write_labels(boards, tmp_path / 'data', ['diode']),
        epochs=1,
        keep_old_labels=True,
        work_dir=tmp_path / '2',
    )
    first, second = tmp_path / '1/model.pth', summary['checkpoint']
    zero_tolerance = dict(atol=0, rtol=0)
    assert_close(
        select_weights(second, 'detector.'),
        read_checkpoint(inputs[1]).weights,
        **zero_tolerance,
    )
    for prefix in ('branches.0.', 'verifier.encoder.'):
        assert_close(
            *(select_weights(x, prefix) for x in (first, second)),
            **zero_tolerance,
        )
    assert select_weights(second, 'verifier.')['calibration'][
        :, 0
    ].tolist() == [4, 5]
    assert Config.fromfile(summary['config']).model.branches == [
        dict(num_classes=1, keep_old_labels=False),
        dict(num_classes=1, keep_old_labels=True),
    ]
    image = next((boards / 'JPEGImages').iterdir())
    output = run_python('-c', PREDICT_OFFLINE, tmp_path / '2', image)
    assert output.splitlines()[-1].split() == STEPS[0] + STEPS[1]
    model = init_detector(summary['config'], second, device='cpu')
    assert len(inference_detector(model, str(image)).pred_instances) > 0

    next_inputs = summary['config'], second, inputs[2]
    options = dict(rename=dict(crystal='fuse'), work_dir=tmp_path / '3')
    with pytest.raises(InputError, match="has branches, .* 'auto'"):
        apis.add(*next_inputs, method='auto', **options)
    weights = make_dinov2_weights()
    weights['layernorm.bias'] += 1
    save_file(weights, tmp_path / 'other.safetensors')
    with pytest.raises(InputError, match='not the encoder that the model'):
        apis.add(
            *next_inputs, verifier=tmp_path / 'other.safetensors', **options
        )
    apis.add(*next_inputs, verifier=dinov2, epochs=1, **options)
    with pytest.raises(InputError, match='the config has none'):
        apis.add(inputs[0], *next_inputs[1:], **options)
    with pytest.raises(InputError, match='6 classes, but the config has 5'):
        apis.add(tmp_path / '1/config.py', *next_inputs[1:], **options)


def test_old_sample_yields_hard_negatives(inputs, boards, dinov2, tmp_path):
    write_image(tmp_path / 'photos/a.jpg')
    verifier = dict(checkpoint=str(dinov2), min_score=0, max_crops=2)
    method = tmp_path / 'method.py'
    method.write_text(
        'method = dict(branch=dict(verifier='
        f'dict({verifier}, type="NearestNeighborVerifier")))'
    )
    summary = apis.add(
        *inputs,
        method=str(method),
        old_sample=write_labels(boards, tmp_path / 'old', STEPS[0], step=0),
        unlabelled=tmp_path / 'photos',
        epochs=1,
        work_dir=tmp_path / 'out',
    )
    verifier_state = select_weights(summary['checkpoint'], 'verifier.')
    assert verifier_state['is_negative'].sum() >= 16
    assert set(verifier_state['labels'].tolist()) == {4}


def test_download_failure_reports_single_error(
    inputs, tmp_path, monkeypatch, capsys
):
    class ConnectError(Exception):
        """Like the HTTP client's, it is no OSError."""

    def fail_download(*args):
        raise ConnectError('Name or service not known')

    monkeypatch.setattr(
        huggingface_hub, 'try_to_load_from_cache', lambda *x: 0
    )
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', fail_download)
    arguments = ['add', *inputs, '--work-dir', tmp_path / 'out']
    assert main([*map(str, arguments)]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert 'Cannot download hf-hub:facebook/dinov2-small' in message
    assert 'not known' in message and '--verifier' in message
    assert not (tmp_path / 'out').exists()


@pytest.mark.parametrize(
    'options, message',
    [
        (dict(verifier='absent'), 'absent: no such file'),
        (dict(verifier=__file__), 'not a safetensors file'),
        (dict(method='auto', verifier='x'), 'not accept verifier'),
        (dict(method='auto', keep_old_labels=True), 'not accept keep_old'),
        (dict(method='branch-no-verifier', unlabelled='x'), 'not accept unl'),
    ],
)
def test_invalid_options_are_rejected(inputs, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        apis.add(*inputs, work_dir=tmp_path / 'out', **options)


def test_run_trains_two_branches(boards, base, dinov2, tmp_path):
    step = dict(
        step=1,
        previous=str(base),
        method=get_branch_options(dinov2, keep_old_labels=True),
        scenario=dict(steps='4+1+1', protocol='overlapped'),
    )
    runs = apis.run(build_tiny_config(boards, tmp_path, dict(continual=step)))
    assert [len(run['ap']) for run in runs] == [4, 5, 6]
    assert runs[2]['old'] == runs[0]['old']
    assert runs[2]['ap']['crystal'] == runs[1]['ap']['crystal']


def test_resume_reproduces_weights(boards, base, dinov2, tmp_path):
    def train(directory, **options):
        method = get_branch_options(dinov2, shared='backbone')
        options['continual'] = dict(step=1, previous=str(base), method=method)
        options['train_cfg.max_epochs'] = 2
        cfg = build_tiny_config(boards, tmp_path / directory, options)
        return ContinualRunner.from_cfg(cfg).train().state_dict()

    expected = train('reference')
    resumed = train(
        'resumed',
        resume=True,
        load_from=str(tmp_path / 'reference/epoch_1.pth'),
    )
    assert_close(resumed, expected, atol=0, rtol=0)


@pytest.mark.slow
def test_distributed_training_with_stock_tools(boards, base, dinov2, tmp_path):
    method = get_branch_options(dinov2, shared='backbone')
    step = dict(step=1, previous=str(base), method=method)
    config = tmp_path / 'config.py'
    build_tiny_config(boards, tmp_path / 'run', dict(continual=step)).dump(
        config
    )
    run_distributed(MMDET / 'tools/train.py', config, '--launcher', 'pytorch')
    checkpoint = tmp_path / 'run/epoch_1.pth'
    labels = select_weights(checkpoint, 'verifier.')['labels']
    data = json.loads(write_labels(boards, tmp_path, STEPS[1]).read_text())
    assert len(labels) == len(data['annotations'])
    torch.load(checkpoint, weights_only=True)
    assert 'continual/new' in run_python(
        MMDET / 'tools/test.py', config, checkpoint
    )
