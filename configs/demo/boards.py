# The config of `mmdet-cl demo`: a small CenterNet, from random weights.
_base_ = [
    '../_base_/models/centernet.py',
    '../_base_/datasets/boards.py',
    '../_base_/runtime.py',
]

continual = dict(
    scenario=dict(
        classes=['capacitor', 'chip', 'led', 'resistor', 'crystal', 'diode'],
        steps='4+2',
        # The new images contain unlabelled objects of old classes.
        protocol='disjoint-latest',
    ),
    step=0,
    method=dict(name='auto'),
    previous=None,
)

model = dict(
    backbone=dict(
        type='ResNet',
        depth=18,
        stem_channels=16,
        base_channels=16,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(0, 1, 2),
        norm_eval=False,
    ),
    neck=dict(
        type='TopDownNeck',
        in_channels=(16, 32, 64),
        feat_channels=32,
        out_channels=32,
    ),
    bbox_head=dict(
        in_channels=32, feat_channels=24, heatmap_prior=0.02, size_prior=5.0
    ),
)

train_cfg = dict(
    type='EpochBasedTrainLoop', max_epochs=dict(per_step=[10, 12])
)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='Adam', lr=dict(per_step=[5e-3, 4e-3])),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=20),
    dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False),
]
default_hooks = dict(checkpoint=dict(interval=5))
val_cfg = val_dataloader = val_evaluator = None
