import json
import shutil

import pytest
import torch
from helpers import ROOT, STEPS, build_tiny_config, run_distributed

from mmdet_cl import InputError
from mmdet_cl.apis import run, runs
from mmdet_cl.datasets.boards import write_boards
from mmdet_cl.engine import ProgressHook


@pytest.fixture
def step_calls(monkeypatch):
    """Record the titles of the training and test calls that execute."""
    calls = dict(train=[], test=[])

    def spy(phase, function):
        def wrapper(*args):
            calls[phase].append(args[-1].rstrip(':'))
            return function(*args)

        return wrapper

    monkeypatch.setattr(runs, 'train_step', spy('train', runs.train_step))
    monkeypatch.setattr(runs, 'evaluate_step', spy('test', runs.evaluate_step))
    return calls


def read_recorded_runs(work_dir):
    data = json.loads((work_dir / 'results.json').read_text())
    assert data['format'] == 1
    return data['runs']


def test_run_shares_base_and_skips_completed_steps(
    boards, tmp_path, step_calls
):
    cfg = build_tiny_config(boards, tmp_path)
    methods = ['finetune', 'sid', 'joint', 'unchanged']
    results = run(cfg, methods)
    assert (
        step_calls['train']
        == step_calls['test']
        == [
            'base, step 0, seed 0',
            *(f'{m}, step 1, seed 0' for m in methods[:3]),
        ]
    )
    assert [
        (r['method'], r['step']) for r in read_recorded_runs(tmp_path)
    ] == [(method, step) for method in methods for step in (0, 1)]
    assert results[-1]['new'] == 0 and results[-1]['old'] == results[0]['map']
    assert results[1]['config']['randomness']['seed'] == 0
    assert results[1]['versions']['torch'] and results[1]['hardware']
    old, new = (
        torch.load(tmp_path / r['checkpoint'])['state_dict'][
            'bbox_head.heatmap_head.2.bias'
        ]
        for r in results[2:4]
    )
    assert torch.equal(new[:4], old)  # SID restored its rows

    assert run(cfg, methods) == results == read_recorded_runs(tmp_path)
    assert len(step_calls['train']) == len(step_calls['test']) == 4
    run(cfg, ['unchanged'], seeds=[1])
    assert step_calls['train'][4:] == ['base, step 0, seed 1']
    assert len(read_recorded_runs(tmp_path)) == 10


@pytest.mark.slow
def test_change_invalidates_only_dependent_steps(boards, tmp_path, step_calls):
    data = shutil.copytree(boards, tmp_path / 'data')
    work_dir, options = tmp_path / 'run', {}

    def get_repeated_steps():
        for titles in step_calls.values():
            titles.clear()
        results = run(build_tiny_config(data, work_dir, options))
        assert read_recorded_runs(work_dir) == results
        return [
            [int(t.split()[2][0]) for t in step_calls[phase]]
            for phase in step_calls
        ]

    assert get_repeated_steps() == [[0, 1], [0, 1]]
    first = read_recorded_runs(work_dir)
    options['continual.method.terms.distill.weight'] = 1
    assert get_repeated_steps() == [[1], [1]]
    (archive,) = work_dir.glob('results-*.json')
    assert json.loads(archive.read_text())['runs'] == first
    assert (work_dir / first[1]['checkpoint']).exists()

    data = data.rename(tmp_path / 'moved')
    options['default_hooks.logger.interval'] = 1
    assert get_repeated_steps() == [[], []]
    options['model.test_cfg.flip_test'] = False
    assert get_repeated_steps() == [[], [0, 1]]
    labels = data / 'Annotations/train0020.xml'  # an image of step 1
    labels.write_text(labels.read_text().replace('</xmax>', '.5</xmax>'))
    assert get_repeated_steps() == [[1], [1]]
    image = data / 'JPEGImages/train0020.jpg'
    shutil.copy(image.with_stem('train0021'), image)
    assert get_repeated_steps() == [[1], [1]]
    teacher = work_dir / first[0]['checkpoint']
    torch.save(dict(torch.load(teacher), note='changed'), teacher)
    assert get_repeated_steps() == [[1], [0, 1]]


def test_interrupted_run_resumes(boards, tmp_path, monkeypatch):
    cfg = build_tiny_config(
        boards, tmp_path / 'a', {'train_cfg.max_epochs': 2}
    )
    epochs = []

    def interrupt_once(self, runner):
        epochs.append(runner.epoch)
        if len(epochs) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressHook, 'before_train_epoch', interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run(cfg, ['sdr'])
    (tmp_path / 'a').rename(tmp_path / 'b')
    results = run(cfg, ['sdr'], work_dir=tmp_path / 'b')
    assert epochs == [0, 1, 0, 1, 1]
    before, after = (
        torch.load(tmp_path / 'b' / r['checkpoint'])['term_states'][
            'prototypes'
        ]
        for r in results
    )
    assert torch.equal(after['sums'][:5], before['sums'])
    first_epoch = torch.load(
        (tmp_path / 'b' / results[1]['checkpoint']).with_name('epoch_1.pth')
    )
    counts = first_epoch['term_states']['prototypes']['counts']
    assert (after['counts'][5:] > 1.5 * counts[5:]).all()


def test_run_starts_from_previous_checkpoint(
    boards, base, tmp_path, step_calls
):
    results = run(
        build_tiny_config(
            boards,
            tmp_path,
            {'continual.step': 1, 'continual.previous': str(base)},
        )
    )
    assert step_calls['train'] == ['gt-prime, step 1, seed 0']
    assert [r['step'] for r in results] == [0, 1]


def test_all_steps_are_validated_before_training(boards, tmp_path, step_calls):
    data = shutil.copytree(boards, tmp_path / 'data')
    with pytest.raises(InputError, match="term 'distill'.*wieght"):
        run(
            build_tiny_config(
                data, tmp_path, {'continual.method.terms.distill.wieght': 1}
            )
        )
    (data / 'JPEGImages/train0020.jpg').unlink()
    with pytest.raises(InputError, match='train0020'):
        run(build_tiny_config(data, tmp_path))
    assert not step_calls['train']


@pytest.mark.slow
def test_base_class_ap_is_retained_over_four_steps(tmp_path):
    steps = [STEPS[0][:3], ['resistor'], ['crystal'], ['diode']]
    write_boards(tmp_path / 'data', steps, (160, 48, 48, 48), test_size=120)
    results = run(
        build_tiny_config(
            tmp_path / 'data',
            tmp_path,
            {
                'continual.scenario.steps': '3+1x3',
                'train_dataloader.batch_size': 8,
                'train_cfg.max_epochs': 10,
                'default_hooks.checkpoint.interval': -1,
            },
        ),
        ['gt-prime', 'finetune'],
    )
    assert [len(result['ap']) for result in results] == [3, 4, 5, 6] * 2
    initial, distilled, finetuned = (
        [results[index]['ap'][name] for name in steps[0]]
        for index in (0, 3, 7)
    )
    # Across seeds and CPUs, GT′'s lowest AP is 48 to 80 and its mean 72 to 89.
    assert min(initial) > 90
    assert min(distilled) > 40 and sum(distilled) / 3 > 65
    assert max(finetuned) < 10
    assert results[3]['new'] > 30


def test_documented_custom_method_runs(boards, base, tmp_path, monkeypatch):
    page = (ROOT / 'docs/research.md').read_text('utf-8')
    for block in page.split('```python\n# ')[1:]:
        name, code = block.split('```')[0].split('\n', 1)
        (tmp_path / name).write_text(code, 'utf-8')
    monkeypatch.syspath_prepend(tmp_path)
    results = run(
        build_tiny_config(
            boards,
            tmp_path / 'run',
            {'continual.step': 1, 'continual.previous': str(base)},
        ),
        [str(tmp_path / 'confident.py')],
    )
    assert results[-1]['method'] == 'confident'
    log = next(tmp_path.glob('run/confident*/*/vis_data/scalars.json'))
    assert (
        json.loads(log.read_text().splitlines()[0])['distill.loss_scores'] > 0
    )


@pytest.mark.slow
def test_distributed_run(boards, tmp_path):
    cfg = build_tiny_config(boards, tmp_path / 'run')
    cfg.dump(tmp_path / 'config.py')
    stdout = run_distributed(
        '-m',
        'mmdet_cl',
        'run',
        tmp_path / 'config.py',
        '--method',
        'gt-prime',
        'sdr',
        '--json',
    )
    results = json.loads(stdout)['runs']
    assert results == read_recorded_runs(tmp_path / 'run')
    assert [r['processes'] for r in results] == [2] * 4
    checkpoint = torch.load(tmp_path / 'run' / results[2]['checkpoint'])
    assert checkpoint['meta']['iter'] == 2  # 16 images, 4 a batch, 2 ranks
    counts = checkpoint['term_states']['prototypes']['counts']
    assert counts.sum() == 16 * 32 * 32  # the cells of both ranks' images


@pytest.mark.parametrize(
    'key, value, message',
    [
        ('continual.method.terms.distill', 0.5, 'distill.weight'),
        ('continual.method', None, 'a name or a dict'),
        ('randomness.seed', 'abc', "'abc'"),
        ('train_dataloader.dataset.annfile', 'x', 'annfile'),
        ('train_dataloader.dataset.pipeline.2.type', 'Warp', 'Warp'),
        ('train_dataloader.batchsize', 4, 'batchsize'),
        ('optim_wrapper.optimizer.type', 'Adm', 'optimiser'),
    ],
)
def test_invalid_config_is_rejected(boards, tmp_path, key, value, message):
    with pytest.raises(InputError, match=message):
        run(build_tiny_config(boards, tmp_path, {key: value}))
