"""Run `add` and predict with one config from each directory of mmdet's zoo.

The results are kept in --work-dir, so a second run repeats only the failures.
docs/detectors.md describes the selection, and has the table.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / 'tests'))

# Before mmdet, which needs its operators.
import mmdet_cl  # noqa: E402, I001
import torch  # noqa: E402
from branch_helpers import write_dinov2  # noqa: E402
from helpers import MMDET  # noqa: E402
from mmdet.apis import init_detector  # noqa: E402
from mmdet.registry import MODELS  # noqa: E402
from mmengine.config import Config  # noqa: E402
from mmengine.registry import init_default_scope  # noqa: E402
from mmengine.runner import set_random_seed  # noqa: E402
from zoo_helpers import (  # noqa: E402
    assert_old_detections_equal,
    narrow_network,
    shrink_inputs,
    write_random_model,
    write_shapes,
)

from mmdet_cl import apis  # noqa: E402
from mmdet_cl.checkpoints import write_checkpoint  # noqa: E402
from mmdet_cl.config import load_config  # noqa: E402
from mmdet_cl.models.detector_config import remove_pretrained_init  # noqa: E402
from mmdet_cl.utils.config_dicts import iterate_dicts  # noqa: E402

ZOO = MMDET / 'configs'
TABLE_PATTERN = re.compile(r'(<!-- sweep -->\n).*(<!-- /sweep -->)', re.DOTALL)


def find_exclusion(cfg: Config) -> str | None:
    """Return why ``cfg`` is not a detector of boxes or instances, if so."""
    model = cfg.get('model') or {}
    if 'type' not in model:
        return 'no model'
    if 'tracker' in model or 'track_head' in model:
        return 'tracking'
    if model['type'] in ('BaseReID', 'ImageClassifier'):
        return 'classification or re-identification'
    if any(part.get('num_stuff_classes') for part in iterate_dicts(model)):
        return 'panoptic segmentation'
    if model['type'] == 'RPN':
        return 'proposals without classes'
    return None


def count_backbone_parameters(model: dict, cache: dict) -> float:
    """Return the size of the backbone, or infinity if it cannot be built."""
    model = model.get('detector', model)
    # A C4 model has its backbone's last stage in the RoI head.
    last_stage = (model.get('roi_head') or {}).get('shared_head')
    parts = [model.get('backbone'), *filter(None, [last_stage])]
    remove_pretrained_init(dict(parts=parts))
    if (key := repr(parts)) not in cache:
        # Random initialisation would take most of the time.
        names = 'uniform_', 'normal_', 'erfinv_'
        stubs: dict = dict.fromkeys(names, lambda tensor, *_, **__: tensor)
        try:
            with patch.multiple(torch.Tensor, **stubs):
                module = torch.nn.ModuleList(map(MODELS.build, parts))
            cache[key] = sum(map(torch.numel, module.parameters()))
        except Exception:
            cache[key] = float('inf')
    return cache[key]


def select_configs() -> dict[str, dict]:
    """Return each directory's smallest config, or why it has none."""
    selection: dict[str, dict] = {}
    cache: dict[str, float] = {}
    for directory in sorted(ZOO.glob('[!_]*/')):
        candidates, exclusions = [], Counter[str]()
        for path in sorted(directory.glob('*.py')):
            try:
                cfg = Config.fromfile(path, import_custom_modules=False)
            except OSError:
                exclusions['a missing base config'] += 1
                continue
            if exclusion := find_exclusion(cfg):
                exclusions[exclusion] += 1
                continue
            size = count_backbone_parameters(cfg.model, cache)
            needs_proposals = cfg.model.type == 'FastRCNN'
            candidates.append(
                (needs_proposals, size, len(path.name), path.name)
            )
        selection[directory.name] = (
            dict(config=min(candidates)[-1])
            if candidates
            else dict(exclusion=exclusions.most_common(1)[0][0])
        )
    return selection


def run_config(path: Path, directory: Path, method: str, narrow: bool) -> dict:
    """Add a class to random weights for the config ``path``, and predict."""
    set_random_seed(0)
    config, checkpoint = path, directory / 'old.pth'
    try:
        config = load_config(path)
        shrink_inputs(config)
        if narrow:
            narrow_network(config)
        frozen = write_random_model(config, checkpoint)
    except Exception:  # `add` must then refuse the config
        traceback.print_exc()
        frozen = None
        write_checkpoint(checkpoint, dict(weight=torch.ones(1)), ['class 0'])
    is_branch = method.startswith('branch') or method.endswith('.py')
    options = dict(verifier=write_dinov2(directory), keep_old_labels=True)
    try:
        summary = apis.add(
            config,
            checkpoint,
            write_shapes(directory / 'train', ['triangle'], 2),
            write_shapes(directory / 'val', ['triangle'], 1, seed=1),
            method=method,
            epochs=1,
            batch_size=2,
            work_dir=directory / 'out',
            **(options if is_branch else {}),
        )
    except mmdet_cl.InputError as error:
        if (directory / 'out').exists():
            raise
        traceback.print_exc()
        message = (
            str(error).replace(f'{ZOO}/', '').replace(f'{directory}/', '')
        )
        return dict(status='refused', message=message)
    model = init_detector(
        summary['config'], summary['checkpoint'], device='cpu'
    )
    image = directory / 'val/0.png'
    # Other methods change the old classes, so that only prediction is checked.
    reference = frozen if is_branch else model
    detections = assert_old_detections_equal(model, reference, image)
    is_old = detections.labels < len(frozen.dataset_meta['classes'])
    return dict(
        status='complete',
        narrow=narrow,
        masks='masks' in detections,
        old_detections=int(is_old.sum()),
        new_detections=int((~is_old).sum()),
    )


def write_result(path: Path, output: Path, method: str, narrow: bool) -> None:
    """Write the result of :func:`run_config` to ``output``, and its log.

    Narrowing may break a config, so only the full width is refused or fails.
    """
    with (
        output.with_suffix('.log').open('w', encoding='utf-8') as log,
        redirect_stdout(log),
        redirect_stderr(log),
    ):
        for is_narrow in (True, False) if narrow else (False,):
            try:
                with tempfile.TemporaryDirectory() as directory:
                    result = run_config(
                        path, Path(directory), method, is_narrow
                    )
            except Exception as error:
                traceback.print_exc()
                result = dict(status='failed', message=repr(error)[:300])
            if result['status'] == 'complete':
                break
    result['cpu_seconds'] = round(time.process_time(), 1)
    output.write_text(json.dumps(result))


def read_result(path: Path) -> dict:
    """Return the result in ``path``, which a crashed process leaves out."""
    if not path.exists():
        return dict(status='failed', message='No result.')
    return json.loads(path.read_text())


def format_table(selection: dict[str, dict], work_dir: Path) -> str:
    """Return the counts and the results of the sweep as Markdown."""
    rows, counts, excluded = [], Counter[str](), dict[str, list]()
    for name, entry in selection.items():
        if 'exclusion' in entry:
            excluded.setdefault(entry['exclusion'], []).append(f'`{name}`')
            continue
        result = read_result(work_dir / f'{name}.json')
        counts[result['status']] += 1
        outcome = 'boxes and masks' if result.get('masks') else 'boxes'
        outcome += '' if result.get('narrow') else ', at full width'
        if result['status'] != 'complete':
            outcome = f'**{result["status"]}**: {result["message"]}'
        rows.append(f'| `{name}` | `{entry["config"][:-3]}` | {outcome} |')
    lines = [
        f'Of {counts.total()} directories, {counts["complete"]} complete '
        f'({counts["complete"] / counts.total():.0%}), {counts["refused"]} '
        f'are refused before training, and {counts["failed"]} fail.',
        '',
        '| Directory | Config | Result |',
        '|---|---|---|',
        *rows,
        '',
        '| Not counted, for holding only | Directories |',
        '|---|---|',
        *(f'| {key} | {", ".join(x)} |' for key, x in excluded.items()),
    ]
    return '\n'.join(lines) + '\n'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        'names',
        nargs='*',
        help='directories, or configs as DIRECTORY/FILE.py, to run again',
    )
    parser.add_argument('--method', default='branch')
    parser.add_argument('--full-width', action='store_true')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/zoo'))
    parser.add_argument(
        '--update-docs',
        action='store_true',
        help='write the table to docs/detectors.md',
    )
    args = parser.parse_args()
    torch.set_num_threads(1)  # a forked OpenMP thread pool would deadlock
    # Formatting each dumped config would take a third of the time.
    patch(
        'mmengine.config.config.FormatCode', lambda text, **_: (text, False)
    ).start()
    init_default_scope('mmdet')
    MODELS.import_from_location()
    results_dir = args.work_dir / Path(args.method).stem
    results_dir.mkdir(parents=True, exist_ok=True)
    selection_file = args.work_dir / 'selection.json'
    if not selection_file.exists():
        selection_file.write_text(json.dumps(select_configs(), indent=1))
    selection = json.loads(selection_file.read_text())
    configs = {
        k: f'{k}/{x["config"]}' for k, x in selection.items() if 'config' in x
    }
    # In this process, so that each fork inherits the lazily imported modules.
    write_result(
        ZOO / configs['retinanet'],
        args.work_dir / 'warm-up.json',
        args.method,
        True,
    )
    has_failure = False
    for name in args.names or configs:
        output = results_dir / f'{Path(name).name}.json'
        if args.names or read_result(output)['status'] == 'failed':
            output.unlink(missing_ok=True)
            process = multiprocessing.get_context('fork').Process(
                target=write_result,
                args=(
                    ZOO / configs.get(name, name),
                    output,
                    args.method,
                    not args.full_width,
                ),
            )
            process.start()
            process.join()
        result = read_result(output)
        has_failure |= result['status'] == 'failed'
        print(name, json.dumps(result), flush=True)
    if args.update_docs:
        page, table = (
            ROOT / 'docs/detectors.md',
            format_table(selection, results_dir),
        )
        text = page.read_text('utf-8')
        page.write_text(
            TABLE_PATTERN.sub(lambda x: x[1] + table + x[2], text), 'utf-8'
        )
    return int(has_failure)


if __name__ == '__main__':
    sys.exit(main())
