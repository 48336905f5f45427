# darknet's recipe. README.md in this directory lists the departures.
_base_ = [
    '../_base_/models/yolov2.py',
    '../_base_/datasets/voc0712.py',
    '../_base_/voc_scenario.py',
    '../_base_/runtime.py',
]

continual = dict(scenario=dict(steps='20'))
model = dict(
    data_preprocessor=dict(
        batch_augments=[
            dict(
                type='BatchSquareResize',
                random_size_range=(320, 608),
                interval=10,
            )
        ]
    ),
)

train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='CenterRandomWarp', size=608, stretch=1.6, pad_val=128),
    dict(type='YOLOXHSVRandomAug', hue_delta=18),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='CenterFit', size=416, pad_val=128),
    *_base_.test_pipeline[2:],  # noqa: F821
]
train_dataloader = dict(
    batch_size=64,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(
    type='IterBasedTrainLoop', max_iters=80200, val_interval=10000
)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='SGD', lr=1e-3, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(norm_decay_mult=0, bias_decay_mult=0),
)
param_scheduler = [
    dict(type='mmdet.QuadraticWarmupLR', by_epoch=False, end=1000),
    dict(type='MultiStepLR', by_epoch=False, milestones=[40000, 60000]),
]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=2000))
log_processor = dict(by_epoch=False)
auto_scale_lr = dict(enable=False, base_batch_size=64)
