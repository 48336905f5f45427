"""Small stand-ins for the data that shipped configs and the docs name."""

import shutil

from helpers import STEPS, write_coco, write_image, write_voc
from mmdet.datasets import CocoDataset, VOCDataset

from mmdet_cl.datasets.boards import write_boards


def write_data(root):
    """Each class has an image of its own, and the last has two."""

    def write_voc_splits(directory, classes, *splits):
        images = {
            f'{directory[-2:]}{i}': [(name, 9, 9, 60 + i, 70 - i)]
            for i, name in enumerate([*classes, classes[-1]])
        }
        image_set = write_voc(root / directory, images)
        for split in splits:
            shutil.copy(image_set, image_set.with_stem(split))

    classes = VOCDataset.METAINFO['classes']
    write_voc_splits('VOCdevkit/VOC2007', classes, 'trainval', 'test')
    write_voc_splits('VOCdevkit/VOC2012', classes, 'trainval')
    write_voc_splits('voc07-small/VOC2007', classes, 'train', 'tune', 'val')
    write_voc_splits(
        'bccd', ['RBC', 'WBC', 'Platelets'], 'train', 'val', 'test'
    )
    names = dict(enumerate(CocoDataset.METAINFO['classes'], 1))
    (root / 'coco/annotations').mkdir(parents=True)
    for split in ('train2017', 'val2017'):
        labels = write_coco(
            root / f'coco/{split}/labels.json',
            names,
            [(i, i, [20, 30, 90, 100]) for i in names],
        )
        labels.rename(root / f'coco/annotations/instances_{split}.json')
    for name in ('train/a', 'train/b', 'val/a'):
        write_image(root / f'imagenet/{name}/0.jpg')
    write_boards(root.parent / 'work_dirs/demo/boards', STEPS, (4, 4), 2)


def shrink_config(value):
    """Make a config's inputs small and its download none, in place."""
    if isinstance(value, list | tuple):
        for item in value:
            shrink_config(item)
    if not isinstance(value, dict):
        return
    small = dict(
        size=64,
        scale=(96, 96),
        scales=value.get('scales') if 'size' in value else [(96, 96)],
        random_size_range=(64, 96),
        batch_size=2,
        num_workers=0,
        persistent_workers=False,
    )
    value.update({key: x for key, x in small.items() if key in value})
    if 'backbone' in value and 'type' in value:
        value['backbone']['init_cfg'] = None
    shrink_config([x for key, x in value.items() if 'anchor' not in key])
