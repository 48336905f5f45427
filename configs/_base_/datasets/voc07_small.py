# VOC2007 trainval with a longest side of 256, split three ways: `train` to
# train on, `tune` to choose settings on and `val` to report on.
data_root = (
    __import__('os').environ.get('MMDET_CL_DATA', 'data') + '/voc07-small'
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        type='CenterRandomWarp',
        size=224,
        scales=(0.75, 0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1),
        max_shift=0.1,
    ),
    dict(type='RandomColorMatrix', strength=0.2),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='CenterFit', size=224),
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
    batch_size=16,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='IncrementalDataset',
        data_root=data_root,
        ann_file='VOC2007/ImageSets/Main/train.txt',
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='IncrementalDataset',
        data_root=data_root,
        ann_file='VOC2007/ImageSets/Main/tune.txt',
        pipeline=test_pipeline,
    ),
)
test_dataloader = dict(
    val_dataloader,
    dataset=dict(
        val_dataloader['dataset'], ann_file='VOC2007/ImageSets/Main/val.txt'
    ),
)
