"""Measure `mmdet-cl add` on BCCD: red and white cells, then platelets.

For a config in configs/bccd, it trains the base model and joint training with
`run`. It then gives `add` the base model and the second step's images, with
only their platelets labelled. `val` and `test` together are reported on.
"""

import argparse
from pathlib import Path

from mmdet_cl import Scenario, apis
from mmdet_cl.annotations import preparation, read_annotations, select_step
from mmdet_cl.config import load_config
from mmdet_cl.config.datasets import get_label_files
from mmdet_cl.reporting.tables import format_table


def write_labels(config: str, directory: Path) -> tuple[Path, Path]:
    """Write the labels of the new class, and those of the test set."""
    cfg = load_config(config)
    scenario = Scenario.build(cfg.continual.scenario)
    train, test = (
        read_annotations(get_label_files(loader.dataset))
        for loader in (cfg.train_dataloader, cfg.test_dataloader)
    )
    new = select_step(train, scenario, 1)
    return (
        preparation.write_coco(directory, 'new', new, scenario.new_classes(1)),
        preparation.write_coco(
            directory, 'test', test.images, scenario.classes
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config')
    parser.add_argument('--method', nargs='+', required=True)
    parser.add_argument('--work-dir', type=Path, required=True)
    args = parser.parse_args()

    new, test = write_labels(args.config, args.work_dir / 'labels')
    # On the rewritten labels, so that every row is scored alike.
    options = {'test_dataloader.dataset.ann_file': str(test.absolute())}
    base, joint = apis.run(args.config, ['joint'], (), args.work_dir, options)
    rows = dict(base=(base['old'], 0.0), joint=(joint['old'], joint['new']))
    for method in args.method:
        summary = apis.add(
            args.config,
            args.work_dir / base['checkpoint'],
            new,
            test,
            method=method,
            work_dir=args.work_dir / f'add-{Path(method).name}',
        )
        rows[method] = summary['old_after']['ap'], summary['new']['ap']
    grid = [[name, *(f'{x:.1f}' for x in row)] for name, row in rows.items()]
    print(format_table([['AP50', 'Old', 'New'], *grid]))


if __name__ == '__main__':
    main()
