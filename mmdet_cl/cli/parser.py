"""The commands' arguments, each named as in the command's function."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from ..structures.scenario import PROTOCOLS
from ..utils.errors import InputError, format_names
from ..version import __version__

_DATA = (
    'labels in COCO, VOC, YOLO, labelme or CVAT format, or a directory of '
    'class directories'
)
_LIST: dict[str, Any] = dict(nargs='+', action='extend')


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='mmdet-cl',
        description='Teach a trained MMDetection detector new classes '
        'without losing the old ones.',
    )
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(
        dest='command', required=True, metavar='COMMAND'
    )

    def add_command(name: str, description: str, config: str = '') -> Callable:
        """Return a function that declares the command's next argument."""
        # An option that is not given takes its function's default.
        command = commands.add_parser(
            name,
            help=description,
            description=description,
            argument_default=argparse.SUPPRESS,
        )

        def declare(name: str, metavar: str, text: str, **kwargs: Any) -> None:
            kwargs = (
                dict(metavar=metavar) if metavar else dict(action='store_true')
            ) | kwargs
            command.add_argument(name, help=text, **kwargs)

        declare('--json', '', 'print only JSON on standard output')
        if config:
            declare('config', 'CONFIG', config)
            declare(
                '--cfg-options', 'KEY=VALUE', 'changes to the config', **_LIST
            )
        return declare

    # fmt: off
    def add_model_command(name: str, description: str) -> Callable:
        declare = add_command(name, description, "the model's config: a file, "
                              "a name in mmdet's zoo or an mmdet:: path")
        declare('checkpoint', 'CHECKPOINT', 'its weights: a file or a URL')
        declare('--old-classes', 'NAME', "the model's classes in order, if "
                'the checkpoint has none or wrong ones', nargs='+')
        return declare

    declare = add_model_command('add', 'teach a trained model new classes, '
                                'or more of those it has')
    declare('data', 'DATA', _DATA, nargs='?')
    declare('--classes', 'NAME', "the classes to learn (default: DATA's new "
            'ones, or else those added before, or else all)', nargs='+')
    declare('--negatives', 'DIR', 'images in which every detection of an '
            'added class is wrong; needs no DATA')
    declare('--val', 'DATA', 'labels to test on (default: a fifth of DATA)')
    declare('--images', 'DIR', 'the images of DATA, if they are not found')
    declare('--val-images', 'DIR', 'the images of --val, likewise')
    declare('--unlabelled', 'DIR',
            'images of other objects, which must not get the new labels')
    declare('--old-sample', 'DATA', 'labelled images of old classes, likewise')
    declare('--rename', 'FROM=TO',
            'change names in the labels, as in Person=person', **_LIST)
    declare('--method', 'M', 'branch (the default) freezes the model and adds '
            'to it; merge then distils that into one network; auto, gt-prime '
            'and the others retrain the same network')
    declare('--verifier', 'PATH', "local DINOv2 weights for branch's verifier "
            '(default: download facebook/dinov2-small)')
    declare('--keep-old-labels', '', 'with branch, let a new object keep its '
            'old label too, as a firefighter is also a person')
    schedules = dict(add=declare)

    declare = add_model_command('merge', 'distil a model with branches into '
                                'one network that stock MMDetection loads')
    declare('--unlabelled', 'DIR', 'images like those that the model will see',
            required=True)
    declare('--data', 'DATA', 'labels of the added classes, besides those '
            'that add used', **_LIST)
    declare('--val', 'DATA', 'labels to test on (default: those of add)')
    declare('--rename', 'FROM=TO', 'change names in the labels', **_LIST)
    declare('--max-images', 'N', 'the most unlabelled images to use (default: '
            '5000)', type=int)
    schedules['merge'] = declare
    for name, declare in schedules.items():
        declare('--epochs', 'N', '(default: more for few images)', type=int)
        declare('--batch-size', 'N', "(default: at most the config's)",
                type=int)
        declare('--lr', 'X', "AdamW's learning rate", type=float)
        declare('--score-thr', 'S', 'the score at which precision and recall '
                'are measured (default: 0.3)', type=float)
        declare('--seed', 'N', '(default: 0)', type=int)
        declare('--work-dir', 'D', f'(default: work_dirs/{name}-<hash>)')

    declare = add_model_command('edit', 'remove or rename classes')
    declare('--remove', 'NAME', 'the classes to remove', **_LIST)
    declare('--keep', 'NAME', 'the classes to keep, instead', **_LIST)
    declare('--rename', 'FROM=TO', 'new names, as in couch=sofa', **_LIST)
    declare('--work-dir', 'D', '(default: work_dirs/edit-<hash>)')

    predict = add_model_command('predict', 'write pictures and COCO labels')
    predict('images', 'IMAGES', 'an image, or a directory of images')
    predict('--no-pictures', '', 'write only the labels', dest='pictures',
            action='store_false')
    evaluate = add_model_command('evaluate', 'write a report on labelled data')
    convert = add_command('convert', 'write labels as understood, as COCO')
    for declare in (evaluate, convert):
        declare('data', 'DATA', _DATA)
        declare('--images', 'DIR', 'the images of DATA, if they are not found')
        declare('--rename', 'FROM=TO', 'change names in the labels', **_LIST)
    convert('output', 'OUTPUT.json', 'the file to write')
    for declare in (predict, evaluate):
        declare('--score-thr', 'S', 'the lowest score of a detection that '
                'counts (default: 0.3)', type=float)
        declare('--work-dir', 'D', '(default: a directory in work_dirs)',
                dest='out_dir')

    declare = add_model_command('export', 'write ONNX, from image to boxes')
    declare('output', 'OUTPUT.onnx', '(default: model.onnx beside CHECKPOINT)',
            nargs='?')
    declare('--images', 'DIR', 'images on which to compare it with PyTorch')

    declare = add_command('demo', 'run a scenario on drawn images, offline')
    declare('--work-dir', 'D', '(default: %(default)s)',
            default='work_dirs/demo')

    split = add_command('split', 'show what each step would train on')
    split('data', 'DATA', _DATA, nargs='+')
    split('--protocol', 'P', '%(choices)s (default: disjoint)',
          choices=PROTOCOLS)
    score = add_command('score', "score any tool's detections")
    score('data', 'DATA', _DATA)
    score('detections', 'DETECTIONS',
          'a directory of VOC comp4 files, or COCO results')
    score('--metric', 'M',
          '11points (default for VOC), area, coco (default for COCO) or '
          'coco-uncapped (default for dense COCO data)')
    for declare in (split, score):
        declare('--steps', 'S', 'classes per step, such as 15+5, or 10+2x5 '
                'for five steps of two', required=True)
        declare('--classes', 'A,B,C', 'the class order (default: all, '
                'alphabetically)', nargs=1)

    scenario_config = 'a config with a `continual` dict'
    declare = add_command('run', 'train and test every step, resuming where '
                          'it stopped', scenario_config)
    declare('--method', 'M', 'names such as finetune, gt-prime or lwf@5, or '
            "method configs (default: the config's)", dest='methods', **_LIST)
    declare('--seed', 'N', "(default: the config's)", dest='seeds', type=int,
            **_LIST)
    declare('--work-dir', 'D', "(default: work_dirs/<config's name>)")

    declare = add_command('report', 'write tables and plots across runs')
    declare('work_dirs', 'D', 'directories that run wrote', nargs='+')
    declare('--out-dir', 'DIR', '(default: the first D)')

    declare = add_command('browse', "draw GT, the teacher's boxes and GT′",
                          scenario_config)
    declare('--previous', 'CHECKPOINT',
            'the teacher (default: continual.previous)')
    declare('--count', 'N', 'images to draw (default: 8)', type=int)
    declare('--seed', 'N', '(default: 0)', type=int)
    declare('--out-dir', 'DIR', '(default: work_dirs/browse)')

    declare = add_command('anchors', 'find anchors by k-means under 1 - IoU')
    declare('data', 'DATA', _DATA, nargs='+')
    declare('--k', 'K', 'the number of anchors (default: 5)', type=int)
    declare('--size', 'N', "the side of the network's input (default: 416)",
            type=int)
    declare('--plot', 'FILE', 'mean IoU against k (default: %(default)s)',
            default='work_dirs/anchors.svg')

    declare = add_command('tree', "write classes' hierarchy from WordNet")
    declare('out', 'FILE', 'the .tree file to write')
    declare('senses', 'CLASS[=SENSE]',
            'such as sofa, cat=cat.n.01 or terrier=n02092468', nargs='+')
    declare('--wordnet', 'DIR', "(default: Debian's wordnet-base)")

    declare = add_command('import-darknet', "convert darknet's .weights to a "
                          'checkpoint', 'a config of the same network')
    declare('weights', 'WEIGHTS', "darknet's file")
    declare('out', 'FILE', 'the .pth file to write')

    declare = add_command('download-voc', 'download VOC2007 and VOC2012')
    declare('--root', 'DIR', '(default: data)')
    # fmt: on
    return parser


def _parse_cfg_options(pairs: list[str]) -> dict:
    from mmengine.config import DictAction  # it imports torch

    namespace = argparse.Namespace(options=None)
    try:
        DictAction([], 'options')(None, namespace, pairs)
    except (ValueError, AssertionError):
        raise InputError(
            '--cfg-options takes KEY=VALUE pairs with matching brackets, but '
            f'got {pairs}.'
        ) from None
    return namespace.options


def _parse_rename(pairs: list[str]) -> dict[str, str]:
    if invalid := [pair for pair in pairs if '=' not in pair]:
        raise InputError(
            f'--rename takes FROM=TO pairs, but got {format_names(invalid)}.'
        )
    return dict(pair.split('=', 1) for pair in pairs)


def _parse_senses(words: list[str]) -> dict[str, str]:
    senses = {x.partition('=')[0]: x.split('=', 1)[-1] for x in words}
    if len(senses) < len(words):
        raise InputError(f'A class is given twice in {format_names(words)}.')
    return senses


def _parse_names(words: list[str]) -> list[str]:
    """Return several words as they are, and split a single one at commas."""
    return words if words[1:] else words[0].split(',')


_CONVERTERS: dict[str, Callable] = dict(
    cfg_options=_parse_cfg_options,
    rename=_parse_rename,
    senses=_parse_senses,
    old_classes=_parse_names,
    classes=_parse_names,
    remove=_parse_names,
    keep=_parse_names,
)


def parse_arguments(argv: Sequence[str] | None) -> tuple[str, bool, dict]:
    """Return the function's name, ``--json`` and the arguments in ``argv``."""
    arguments = vars(_build_parser().parse_args(argv))
    for key in arguments.keys() & _CONVERTERS:
        arguments[key] = _CONVERTERS[key](arguments[key])
    name = arguments.pop('command').replace('-', '_')
    return name, arguments.pop('json', False), arguments
