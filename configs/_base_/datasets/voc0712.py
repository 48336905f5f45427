# VOC2007 and VOC2012 trainval, tested on VOC2007 test, at 512 pixels.
data_root = (
    __import__('os').environ.get('MMDET_CL_DATA', 'data') + '/VOCdevkit'
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='CenterRandomWarp', size=512),
    dict(type='RandomColorMatrix'),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='CenterFit', size=512),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        type='PackDetInputs',
        meta_keys=(
            'img_id',
            'img_path',
            'ori_shape',
            'img_shape',
            'scale_factor',
            'border',
        ),
    ),
]

train_dataloader = dict(
    batch_size=32,
    drop_last=True,
    num_workers=8,
    persistent_workers=True,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='IncrementalDataset',
        data_root=data_root,
        ann_file=[
            'VOC2007/ImageSets/Main/trainval.txt',
            'VOC2012/ImageSets/Main/trainval.txt',
        ],
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=8,
    num_workers=8,
    persistent_workers=True,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='IncrementalDataset',
        data_root=data_root,
        ann_file='VOC2007/ImageSets/Main/test.txt',
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
