# The circuit boards that `mmdet-cl demo` generates.
data_root = 'work_dirs/demo/boards'

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(
        type='CenterRandomWarp',
        size=128,
        scales=(0.9, 1.0, 1.1),
        max_shift=0.05,
    ),
    dict(type='RandomColorMatrix', strength=0.2),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='CenterFit', size=128),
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
        ann_file='ImageSets/Main/train.txt',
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
        ann_file='ImageSets/Main/test.txt',
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
