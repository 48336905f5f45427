"""The commands and examples in the docs, run on small generated inputs.

bash expands each page's ``sh`` blocks, and their commands run in this process.
"""

import ast
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from helpers import (
    MMDET,
    ROOT,
    build_model,
    build_tiny_config,
    build_yolo_config,
    save_as_stock,
    write_image,
    write_voc_directory,
)
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import Config
from stub_data import shrink_config

from mmdet_cl import apis
from mmdet_cl.apis import demonstration
from mmdet_cl.cli import main
from mmdet_cl.cli.parser import parse_arguments
from mmdet_cl.config import expand_config, load_config, resolve_method
from mmdet_cl.hierarchy.wordnet import DEBIAN_DIRECTORY
from mmdet_cl.models.adapters import has_adapter
from mmdet_cl.models.teacher import build_adapted_model

PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ('README.md', 'docs/*.md', 'configs/*/README.md')
    for path in sorted(ROOT.glob(pattern))
]
SLOW_PAGES = ('configs/gt_prime/README.md', 'configs/rnol/README.md')
# Its commands take hours, so only their arguments are checked.
RESULTS_PAGE = 'docs/results.md'
# They install packages or need other machines.
SKIPPED_PROGRAMS = ('make', 'pip', 'srun', 'torchrun', 'tools/gpu.sh')


def read_code_blocks(page, language):
    text = (ROOT / page).read_text('utf-8')
    return re.findall(f'```{language}\n(.*?)```', text, re.S)


def parse_commands(page):
    """Return the argv of each command in ``page``, as bash expands it."""
    stubs = [f'{name}() {{ :; }}' for name in SKIPPED_PROGRAMS] + [
        f'{name}() {{ printf "%s\\0" {name} "$@" >&3; echo >&3; }}'
        for name in ('mmdet-cl', 'python')
    ]
    lines = [f'TOOLS={MMDET}/tools', *stubs, 'exec 3>&1']
    script = '\n'.join([*lines, *read_code_blocks(page, 'sh')])
    output = subprocess.check_output(
        ['bash', '-e', '-c', script], cwd=ROOT, text=True
    )
    return [line.split('\0')[:-1] for line in output.splitlines()]


def narrow_config(cfg):
    """Reduce the widths, the input size and the schedule of ``cfg``."""
    shrink_config(cfg)
    model = cfg.model
    if (
        model.backbone.type == 'ResNet'
        and 'base_channels' not in model.backbone
    ):
        model.backbone.update(base_channels=4, stem_channels=4)
        widths = model.neck.in_channels
        model.neck.in_channels = (
            widths // 16 if type(widths) is int else [x // 16 for x in widths]
        )
    if model.type == 'BackboneClassifier':
        model.backbone.base_channels = 2
        model.update(in_channels=64, num_classes=2)
    if 'rpn_head' in model:
        model.train_cfg.rpn_proposal.max_per_img = 20
        model.test_cfg.rpn.max_per_img = 20
    if 'max_iters' in cfg.train_cfg:
        cfg.train_cfg.max_iters = 2
    # Commands for mmdet's tools name the checkpoint of this last epoch.
    elif 'animals.py' not in sys.argv:
        cfg.train_cfg.max_epochs = 1


@pytest.fixture
def user_files(stub_data_dir, boards, base, dinov2, monkeypatch):
    """Write the input files that the docs name, and stub all downloads."""
    Path('configs').symlink_to(ROOT / 'configs')
    build_tiny_config(boards, '').dump('my_config.py')
    shutil.copy(base, 'my_model.pth')
    for directory in ('new_labels', 'more_labels', 'test_labels'):
        images = {str(i): [('terrier', 9, 9, 50, 50 + i)] for i in range(5)}
        write_voc_directory(Path(directory), images)
    tree = dict(children=dict(animal=['cat', 'dog']))
    cfg = build_yolo_config(boards, {'model.bbox_head.tree': tree})
    cfg.dump('my_yolo.py')
    model = build_adapted_model(cfg.model, ['cat', 'dog']).model
    save_as_stock('my_yolo.pth', model, ['cat', 'dog'])
    for name in ('poodle', 'terrier'):
        write_image(Path(f'breeds/{name}/0.jpg'))
    write_image(Path('photo.jpg'))
    for seed, name in enumerate(['photos/a', 'photos/b', 'negatives/a']):
        write_image(Path(f'{name}.jpg'), seed=seed)
    with open('yolov2-voc.weights', 'wb') as file:
        file.truncate(16 + 4 * 50_676_061)
    for code in read_code_blocks('docs/research.md', 'python'):
        if match := re.match(r'# (\w+\.py)\n', code):
            Path(match[1]).write_text(code, 'utf-8')

    def read_small_config(path, *args, read_config=Config.fromfile, **kwargs):
        cfg = read_config(path, *args, **kwargs)
        if 'train_cfg' in cfg and 'work_dirs' not in str(path):
            narrow_config(cfg._cfg_dict)
        return cfg

    monkeypatch.setattr(Config, 'fromfile', read_small_config)
    monkeypatch.setattr(apis, 'download_voc', lambda root='data': Path(root))
    monkeypatch.setattr(
        huggingface_hub,
        'try_to_load_from_cache',
        lambda repo_id, filename: str(dinov2 / filename),
    )
    monkeypatch.setattr(demonstration, 'METHODS', ['finetune'])
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for module, registry, name in (
        ('my_terms', MODELS, 'ConfidentDistillationTerm'),
        ('fovea_adapter', TASK_UTILS, 'FoveaHeadAdapter'),
    ):
        sys.modules.pop(module, None)
        registry.module_dict.pop(name, None)


def run_command(program, *args):
    """Run a command, with one seed for ``run`` and one epoch for training."""
    if program == 'mmdet-cl':
        arguments = parse_arguments(args)[2]
        args = list(args)
        if seeds := arguments.get('seeds'):
            start = args.index('--seed') + 1
            del args[start + 1 : start + len(seeds)]
        if args[0] == 'merge' or args[0] == 'add' and 'data' in arguments:
            args += ['--epochs', '1']
        assert main(args) == 0, args
    elif args[0] != '-c':
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, 'argv', list(args))
            patch.setenv('LOCAL_RANK', '0')  # mmdet's tools leave it set
            runpy.run_path(args[0], run_name='__main__')


def read_first_scalars(pattern):
    """Return the first logged values of the run that matches ``pattern``."""
    (path,) = Path().glob(f'{pattern}/*/vis_data/scalars.json')
    return json.loads(path.read_text().splitlines()[0])


@pytest.mark.parametrize(
    'page',
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW_PAGES))
        for page in PAGES
        if page != RESULTS_PAGE and parse_commands(page)
    ],
)
def test_page_commands_run(page, user_files):
    has_wordnet = Path(DEBIAN_DIRECTORY, 'data.noun').exists()
    for command in parse_commands(page):
        if command[1] != 'tree' or has_wordnet:
            run_command(*command)
    for code in read_code_blocks(page, 'python'):
        if 'DetInferencer(' in code and "'photo.jpg'" in code:
            exec(code, {})
            assert Path('out/vis/photo.jpg').exists()


def test_example_scenario_trains_every_step(user_files):
    runs = apis.run('animals.py')
    classes = ['dog', 'cat', 'horse', 'sheep', 'cow']
    assert [list(run['ap']) for run in runs] == [
        classes[:count] for count in (3, 4, 5)
    ]


def test_example_method_trains_with_example_term(user_files):
    options = {'continual.step': 1, 'continual.previous': 'my_model.pth'}
    runs = apis.run(
        'my_config.py', ['confident.py'], work_dir='run', cfg_options=options
    )
    assert runs[-1]['method'] == 'confident'
    assert read_first_scalars('run/confident*')['distill.loss_scores'] > 0


def test_example_adapter_supports_fovea_head(user_files):
    cfg = Config.fromfile(
        MMDET / 'configs/foveabox/fovea_r50_fpn_4xb4-1x_coco.py'
    )
    cfg.model.neck.out_channels = 8
    cfg.model.bbox_head.update(in_channels=8, feat_channels=8, num_classes=2)
    cfg.default_hooks.logger.interval = 1
    inputs = cfg, 'fovea.pth', 'new_labels'
    options = dict(method='gt-prime', epochs=1, work_dir='fovea')
    assert not has_adapter(cfg.model)

    __import__('fovea_adapter')
    save_as_stock('fovea.pth', build_model(cfg.model, 2), ['cat', 'dog'])
    assert apis.add(*inputs, **options)['new_classes'] == ['terrier']
    scalars = read_first_scalars('fovea/train-*')
    assert scalars['det.loss_cls'] > 0 and scalars['gt_prime.kept'] > 0
    assert {'distill.loss_logits', 'distill.loss_bbox'} <= scalars.keys()


def test_results_page_commands_are_valid(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = parse_commands(RESULTS_PAGE)
    assert len(commands) > 10
    for program, *args in commands:
        if program == 'python':
            assert all(Path(x).is_file() for x in args if x.endswith('.py'))
            continue
        name, _, arguments = parse_arguments(args)
        if name == 'run':
            expand_config(
                load_config(arguments['config'], arguments.get('cfg_options'))
            )
            assert all(map(resolve_method, arguments.get('methods', ())))


@pytest.mark.parametrize('page', PAGES)
def test_links_resolve_and_examples_parse(page):
    for code in read_code_blocks(page, 'python'):
        ast.parse(code)
    path = ROOT / page
    for link in re.findall(r'\]\((?!http)(.*?)\)', path.read_text('utf-8')):
        name, _, anchor = link.partition('#')
        target = path.parent / name if name else path
        assert target.exists(), link
        if anchor:
            titles = re.findall('^#+ (.*)', target.read_text('utf-8'), re.M)
            slugs = [re.sub(r'[^\w -]', '', x.lower()) for x in titles]
            assert anchor in [x.replace(' ', '-') for x in slugs], link
