"""Draw the README's picture, from the work directory of ``mmdet-cl demo``."""

import argparse
from pathlib import Path

import mmcv
import torch
from matplotlib.figure import Figure

from mmdet_cl import Scenario
from mmdet_cl.reporting.overlays import (
    GT_COLOR,
    KEPT_COLOR,
    draw_box,
    draw_image,
)
from mmdet_cl.structures.results import read_results

TITLES = dict(
    unchanged='Before', finetune='After fine-tuning', auto='After auto'
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('work_dir', type=Path)
    parser.add_argument('out', type=Path)
    args = parser.parse_args()
    runs = read_results(args.work_dir / 'results.json')
    last = {run['method']: run for run in runs if run['step'] == 1}
    figure = Figure(figsize=(9, 3.25), layout='constrained')
    for axes, (method, title) in zip(figure.subplots(1, 3), TITLES.items()):
        sample = last[method]['samples'][1]
        image = mmcv.imread(args.work_dir / sample['image'])
        draw_image(axes, torch.from_numpy(image).permute(2, 0, 1), title)
        old = Scenario.build(last[method]['scenario']).new_classes(0)
        for detection in sample['detections']:
            color = KEPT_COLOR if detection['name'] in old else GT_COLOR
            draw_box(
                axes, torch.tensor(detection['bbox']), detection['name'], color
            )
    figure.savefig(args.out, dpi=100)


if __name__ == '__main__':
    main()
