# Red and white blood cells, then platelets. Sized for two CPU cores.
continual = dict(
    scenario=dict(
        steps=[['RBC', 'WBC'], ['Platelets']], protocol='disjoint-latest'
    )
)

data_root = __import__('os').environ.get('MMDET_CL_DATA', 'data') + '/bccd'
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='Resize', scale=(320, 256)),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(320, 256)),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='IncrementalDataset',
        data_root=data_root,
        ann_file='ImageSets/Main/train.txt',
        pipeline=train_pipeline,
    ),
)
test_dataloader = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='IncrementalDataset',
        data_root=data_root,
        ann_file=['ImageSets/Main/val.txt', 'ImageSets/Main/test.txt'],
        pipeline=test_pipeline,
    ),
)

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=12)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.04, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False),
]

# Strides 8 and 16 cover every cell.
backbone = dict(
    type='ResNet',
    depth=18,
    num_stages=3,
    strides=(1, 2, 2),
    dilations=(1, 1, 1),
    out_indices=(1, 2),
    frozen_stages=2,
    norm_cfg=dict(type='BN', requires_grad=False),
    norm_eval=True,
    init_cfg=dict(
        type='Pretrained', checkpoint='hf-hub:timm/resnet18.tv_in1k'
    ),
)
