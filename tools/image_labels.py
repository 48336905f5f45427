"""Replace the boxes of some classes by image labels, for an ablation.

It writes two COCO files and prints their paths. Images that show none of those
classes keep their boxes in both. The others have only labels in `weak`, and
are left out of `control`.
"""

import argparse
from pathlib import Path

from mmdet_cl.annotations import Box, check_classes, read_annotations
from mmdet_cl.annotations.preparation import write_coco


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', help='labels with boxes')
    parser.add_argument('out_dir', type=Path)
    parser.add_argument('classes', nargs='+')
    args = parser.parse_args()
    annotations = read_annotations(args.data)
    check_classes(annotations, args.classes)
    boxed, unboxed = [], []
    for image in annotations.images:
        names = {box.name for box in image.boxes if not box.ignore}
        if names.isdisjoint(args.classes):
            kept = [box for box in image.boxes if box.name not in args.classes]
            boxed.append(image._replace(boxes=kept))
        else:
            labels = [Box.from_image_label(name) for name in sorted(names)]
            unboxed.append(image._replace(boxes=labels, boxed=False))
    for name, images in dict(weak=boxed + unboxed, control=boxed).items():
        print(write_coco(args.out_dir, name, images, annotations.classes))


if __name__ == '__main__':
    main()
