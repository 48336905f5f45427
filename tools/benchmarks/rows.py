"""What is timed."""

from pathlib import Path
from typing import NamedTuple

import mmdet
import torch

from mmdet_cl import config_path

GPU = torch.cuda.is_available()


class Network(NamedTuple):
    """A config, with the side of its input and the batch that it trains on."""

    config: str
    side: int
    batch_size: int


class Row(NamedTuple):
    """One comparison.

    Attributes:
        work: A key of ``works.WORKS``, or ``'add'`` for its training step.
        step: Of the scenario. From step 1, both sides have a teacher.
        objects: In each image.
        against: A method of ours, in place of stock.
    """

    network: Network
    work: str = 'train'
    step: int = 0
    objects: int = 3
    precision: str = 'auto'
    against: str | None = None


R18 = Network(
    config_path('gt_prime/centernet_r18_1xb16-224_voc07-small-15+5.py'),
    192,
    128 if GPU else 16,
)
R50 = Network(
    config_path('gt_prime/centernet_r50_1xb32-512-70e_voc0712-15+5.py'),
    512,
    32 if GPU else 2,
)
RCNN = Network(
    config_path('rnol/faster-rcnn_r18_1xb8-256_voc07-small-10+10.py'),
    256,
    32 if GPU else 8,
)
GFL = Network(
    f'{Path(mmdet.__file__).parent}/.mim/configs/gfl/gfl_r50_fpn_1x_coco.py',
    1333 if GPU else 416,
    8 if GPU else 2,
)

DEFAULT_ROWS = {
    'centernet-r18-train': Row(R18, step=1),
    'centernet-r18-train-crowded': Row(R18, step=1, objects=50),
    'centernet-r18-base-train': Row(R18),
    'centernet-r50-train': Row(R50, step=1),
    'centernet-r18-train-fp32': Row(R18, step=1, precision='float32'),
    'gfl-r50-add': Row(GFL, 'add', step=1),
    'faster-rcnn-r18-train': Row(RCNN),
    'centernet-r18-test': Row(R18, 'test'),
    'centernet-r18-infer-one': Row(R18, 'infer-one'),
    'centernet-r18-infer-many': Row(R18, 'infer-many'),
    'centernet-r50-pipeline': Row(R50, 'pipeline'),
}
ROWS = {
    **DEFAULT_ROWS,
    'centernet-r18-pipeline': Row(R18, 'pipeline'),
    'gfl-r50-test': Row(GFL, 'test'),
    'centernet-r50-infer-one': Row(R50, 'infer-one'),
    'centernet-r50-base-train': Row(R50),
    'centernet-r18-base-train-crowded': Row(R18, objects=50),
    'centernet-r50-train-crowded': Row(R50, step=1, objects=50),
    'centernet-r50-base-train-crowded': Row(R50, objects=50),
    'centernet-r50-train-fp32': Row(R50, step=1, precision='float32'),
    'centernet-r50-test': Row(R50, 'test'),
    'gfl-r50-infer-one': Row(GFL, 'infer-one'),
    'faster-rcnn-r18-test': Row(RCNN, 'test'),
    'faster-rcnn-r18-infer-one': Row(RCNN, 'infer-one'),
    'faster-rcnn-r18-reserve': Row(RCNN, against='finetune'),
}
