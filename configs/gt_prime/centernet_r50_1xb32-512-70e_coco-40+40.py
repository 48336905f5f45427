# The paper's network and schedule on COCO, which the paper does not use.
_base_ = './centernet_r50_1xb32-512-70e_voc0712-15+5.py'

continual = dict(
    scenario=dict(
        # In the order of COCO's category ids.
        classes=__import__('mmdet.datasets').datasets.CocoDataset.METAINFO[
            'classes'
        ],
        steps='40+40',
        protocol='overlapped',
    )
)

data_root = __import__('os').environ.get('MMDET_CL_DATA', 'data') + '/coco'
train_dataloader = dict(
    dataset=dict(
        data_root=data_root,
        ann_file='annotations/instances_train2017.json',
        img_dir='train2017',
    )
)
val_dataloader = dict(
    dataset=dict(
        data_root=data_root,
        ann_file='annotations/instances_val2017.json',
        img_dir='val2017',
    )
)
test_dataloader = val_dataloader
