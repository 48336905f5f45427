# With a class tree, so it can also learn from image-level labels.
_base_ = './yolov2_r18_1xb16-224_voc07-small.py'

model = dict(
    bbox_head=dict(
        tree=dict(
            children=dict(
                animal=['bird', 'cat', 'cow', 'dog', 'horse', 'sheep'],
                vehicle=[
                    'aeroplane',
                    'bicycle',
                    'boat',
                    'bus',
                    'car',
                    'motorbike',
                    'train',
                ],
                household=[
                    'bottle',
                    'chair',
                    'diningtable',
                    'pottedplant',
                    'sofa',
                    'tvmonitor',
                ],
                human=['person'],
            )
        )
    )
)
