import json
import sys
from pathlib import Path

import pytest
from helpers import build_tiny_config, run_python, write_voc

from mmdet_cl.apis import demonstration
from mmdet_cl.cli import main
from mmdet_cl.models.detectors import distillation

COMMAND = Path(sys.executable).with_name('mmdet-cl')


@pytest.fixture
def labels(tmp_path):
    return str(
        write_voc(
            tmp_path,
            dict(
                a=[
                    ('dog', 1, 1, 9, 9),
                    ('cat', 1, 1, 9, 9),
                    ('cat', 1, 1, 9, 9, 1),
                ],
                b=[('dog', 1, 1, 9, 9)],
            ),
        )
    )


@pytest.mark.parametrize(
    'command, environment',
    [([COMMAND], {}), (['-m', 'mmdet_cl'], dict(MMDET_CL_REGISTER='0'))],
)
def test_split_prints_only_json_and_needs_no_torch(
    labels, tmp_path, command, environment
):
    (tmp_path / 'torch.py').write_text(
        'raise SystemExit("torch was imported")'
    )
    stdout = run_python(
        *command,
        'split',
        labels,
        '--steps',
        '1+1',
        '--json',
        env=dict(environment, PYTHONPATH=str(tmp_path)),
    )
    assert json.loads(stdout) == dict(
        steps=[
            dict(classes=['cat'], images=1, boxes=1),
            dict(classes=['dog'], images=1, boxes=1),
        ]
    )


def test_score(labels, tmp_path, capsys):
    (tmp_path / 'dog.txt').write_text('a 0.9 1 1 9 9')
    args = [
        'score',
        labels,
        str(tmp_path),
        '--steps',
        '1+1',
        '--classes',
        'dog,cat',
        '--metric',
        'area',
    ]
    assert main([*args, '--json']) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == dict(
        ap=dict(dog=50, cat=0), map=25, old=50, new=0, f1=0
    )
    assert "no file for 'cat'" in err
    main(args)
    assert 'Old mAP  50.00' in capsys.readouterr().out


@pytest.mark.parametrize(
    'args, message',
    [
        ('split absent.txt --steps 1', 'absent.txt: no such'),
        ('split {} --steps 1+1 --classes dog,cow', "'cow' is not in"),
        ('score {} absent.json --steps 2', 'absent.json'),
        ('run absent.py', 'absent.py: no such config'),
        ('run {}', 'cannot read the config'),
        ('run demo/boards.py --cfg-options a', 'KEY=VALUE'),
        ('report absent', 'results.json'),
    ],
)
def test_input_error_prints_one_line(labels, capsys, args, message):
    assert main([arg.format(labels) for arg in args.split()]) == 1
    out, err = capsys.readouterr()
    error = err.removeprefix('Loading MMDetection.\n')
    assert not out and message in error and len(error.splitlines()) == 1


def test_demo_with_short_schedule(tmp_path, monkeypatch, capsys):
    original_write, original_load = (
        demonstration.write_boards,
        demonstration.load_config,
    )
    monkeypatch.setattr(
        demonstration,
        'write_boards',
        lambda root, steps, **_: original_write(root, steps, (16, 16), 6),
    )
    monkeypatch.setattr(
        demonstration,
        'load_config',
        lambda path, options: original_load(
            path, {**options, 'train_cfg.max_epochs': 2}
        ),
    )
    assert main(['demo', '--work-dir', str(tmp_path), '--json']) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == json.loads(
        (tmp_path / 'results.json').read_text()
    )
    assert 'gt-prime, step 1, seed 0: train 100%' in err and 'remaining' in err
    assert 'data:image/jpeg' in (tmp_path / 'report.html').read_text('utf-8')


def test_internal_key_error_is_not_config_error(boards, tmp_path, monkeypatch):
    # A built-in adds no frame, so the traceback ends in the package's code.
    monkeypatch.setattr(distillation, 'convert_modules', set().remove)
    build_tiny_config(boards, tmp_path / 'run').dump(tmp_path / 'config.py')
    with pytest.raises(KeyError, match='ContinualCenterNet'):
        main(['run', str(tmp_path / 'config.py')])
