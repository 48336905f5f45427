"""Recovery from kills, full disks and concurrent runs."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from faults import run_command, start_command
from helpers import build_tiny_config
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.engine import ContinualRunner

KILLS = int(os.environ.get('MMDET_CL_KILLS', 4))


@pytest.fixture
def command(boards, base, dinov2, tmp_path):
    """Return a builder of a command's arguments, except its work_dir."""
    options = {
        'train_cfg.max_epochs': 3,
        'continual.method.name': 'auto',
        'default_hooks.checkpoint.max_keep_ckpts': 1,
    }
    config = tmp_path / 'config.py'
    build_tiny_config(boards, tmp_path, options).dump(config)
    labels = boards / 'ImageSets/Main/test.txt'
    add = [config, base, labels, '--val', labels, '--epochs', 3]
    add += ['--verifier', dinov2]
    arguments = dict(run=[config], add=add, demo=[])
    return lambda name: [name, *arguments[name], '--work-dir']


def read_final_weights(work_dir):
    paths = sorted(
        work_dir.rglob('model.pth'), key=lambda x: x.parent.name[:9]
    )
    return [read_checkpoint(path).weights for path in paths]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize('name', ['run', 'add', 'demo'])
@pytest.mark.slow
def test_killed_command_resumes_to_identical_weights(name, command, tmp_path):
    log, rng = tmp_path / 'log', random.Random(0)
    process = start_command([*command(name), tmp_path / 'reference'], log)
    start_time = time.monotonic()
    process.join(300)
    seconds = time.monotonic() - start_time
    assert process.exitcode == 0, log.read_text()
    expected = read_final_weights(tmp_path / 'reference')
    assert len(expected) == 2

    kills = 0
    while kills < KILLS:
        work_dir = tmp_path / f'broken{kills}'
        status = None
        while status != 0:
            arguments = [*command(name), work_dir], log
            if kills >= KILLS:
                process = run_command(*arguments)
            elif kills % 2:
                process = run_command(*arguments, 'kill', rng.randint(1, 6))
            else:
                process = start_command(*arguments)
                process.join(rng.uniform(0.05, 0.6) * seconds)
                process.kill()
                process.join()
            status = process.exitcode
            assert status in (0, -signal.SIGKILL), log.read_text()
            kills += status != 0
        assert_close(read_final_weights(work_dir), expected, atol=0, rtol=0)
        assert not list(work_dir.rglob('*.pth.*'))


def test_full_disk_preserves_last_checkpoint(command, tmp_path):
    arguments = [*command('run'), tmp_path / 'run'], tmp_path / 'log'
    assert run_command(*arguments, 'disk').exitcode == 1
    log = (tmp_path / 'log').read_text()
    assert 'Traceback' not in log
    assert 'File too large' in log and 'epoch_2.pth' in log
    (pointer,) = tmp_path.glob('run/*/last_checkpoint')
    assert read_checkpoint(pointer.read_text()).iters == 4
    assert not list(tmp_path.rglob('*.partial'))
    assert run_command(*arguments).exitcode == 0


@pytest.mark.skipif(os.geteuid() == 0, reason='root may write anywhere')
def test_read_only_work_dir_is_reported(command, tmp_path):
    (tmp_path / 'run').mkdir(0o555)
    log = tmp_path / 'log'
    assert run_command([*command('run'), tmp_path / 'run'], log).exitcode == 1
    message = log.read_text().splitlines()[-1]
    assert message.startswith('mmdet-cl: error: [Errno 13] Permission')


@pytest.mark.parametrize('name', ['run', 'add'])
@pytest.mark.slow
def test_concurrent_run_in_work_dir_is_rejected(
    name, command, boards, tmp_path
):
    arguments, log = [*command(name), tmp_path / 'run'], tmp_path / 'log'
    first = start_command(arguments, tmp_path / 'first', 'pause')
    try:
        wait_until(lambda: any(tmp_path.glob('run/*/epoch_1.pth')))
        assert run_command(arguments, log).exitcode == 1
        assert 'Another run is using' in log.read_text()
        # As under tools/train.py, which has no lock around the runner.
        (work_dir,) = (x.parent for x in tmp_path.glob('run/*/epoch_1.pth'))
        with pytest.raises(InputError, match='Another run is using'):
            ContinualRunner.from_cfg(
                build_tiny_config(boards, work_dir)
            ).train()
        assert not (work_dir / 'boards.py').exists()
    finally:
        first.kill()


def list_group_processes(group):
    """Return the running processes of a process group."""
    processes = []
    for path in Path('/proc').glob('[0-9]*/stat'):
        try:
            state, _, group_id = (
                path.read_text().rpartition(')')[2].split()[:3]
            )
        except OSError:
            continue
        processes += [path] * (int(group_id) == group and state != 'Z')
    return processes


@pytest.mark.skipif(not Path('/proc/self').exists(), reason='it reads /proc')
@pytest.mark.parametrize('fault', ['ctrl-c', 'pause'])
@pytest.mark.slow
def test_workers_exit_with_main_process(fault, command, tmp_path):
    arguments = [*command('run'), tmp_path / 'run', '--cfg-options'] + [
        f'train_dataloader.{option}'
        for option in ('num_workers=2', 'persistent_workers=True')
    ]
    log = tmp_path / 'log'
    process = start_command(arguments, log, fault)
    if fault == 'pause':  # and then kill the main process alone
        wait_until(lambda: any(tmp_path.glob('run/*/epoch_1.pth')))
        assert len(list_group_processes(process.pid)) >= 3
        process.kill()
        assert run_command(arguments, log).exitcode == 0, log.read_text()
    else:
        process.join(120)
        assert process.exitcode == 130
        assert 'Traceback' not in log.read_text()
    wait_until(lambda: not list_group_processes(process.pid))
