# Pretrains the backbone as a classifier: 160 epochs at 224, then 10 at 448.
# `train` and `val` each hold a directory of images for each class.
_base_ = '../_base_/runtime.py'

data_root = __import__('os').environ.get('MMDET_CL_DATA', 'data') + '/imagenet'
model = dict(
    type='BackboneClassifier',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[0, 0, 0],
        std=[255, 255, 255],
        bgr_to_rgb=True,
    ),
    backbone=dict(type='Darknet19', out_indices=(5,)),
    in_channels=1024,
    num_classes=1000,
)

small, large = (
    [
        dict(type='LoadImageFromFile'),
        dict(
            type='CenterRandomWarp',
            size=size,
            scales=(0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
            stretch=1.3,
            pad_val=128,
        ),
        dict(type='RandomColorMatrix'),
        dict(type='PackDetInputs'),
    ]
    for size in (224, 448)
)
train_dataloader = dict(
    batch_size=128,
    num_workers=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='ClassFolderDataset',
        data_root=data_root,
        folder='train',
        pipeline=small,
    ),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=8,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='ClassFolderDataset',
        data_root=data_root,
        folder='val',
        classes_from='train',
        test_mode=True,
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='CenterFit', size=448, pad_val=128),
            dict(type='PackDetInputs'),
        ],
    ),
)
test_dataloader = val_dataloader
val_evaluator = test_evaluator = dict(type='ImageAccuracy')

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=170, val_interval=10)
custom_hooks = [
    dict(type='PipelineSwitchHook', switch_epoch=160, switch_pipeline=large),
    dict(type='NumClassCheckHook'),
    dict(type='PlainCheckpointHook'),
]
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0),
)
param_scheduler = dict(type='PolyLR', power=4, eta_min=1e-3, end=160)
