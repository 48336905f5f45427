# Sized for two CPU cores.
_base_ = [
    '../_base_/models/centernet.py',
    '../_base_/datasets/voc07_small.py',
    '../_base_/voc_scenario.py',
    '../_base_/runtime.py',
]

model = dict(
    backbone=dict(
        type='ResNet',
        depth=18,
        out_indices=(1, 2, 3),
        frozen_stages=2,
        norm_cfg=dict(type='BN', requires_grad=False),
        norm_eval=True,
        init_cfg=dict(
            type='Pretrained', checkpoint='hf-hub:timm/resnet18.tv_in1k'
        ),
    ),
    neck=dict(
        type='TopDownNeck',
        in_channels=(128, 256, 512),
        feat_channels=128,
        out_channels=96,
    ),
    bbox_head=dict(
        in_channels=96,
        heatmap_prior=0.02,
        size_prior=6.0,
        loss_wh=dict(loss_weight=0.2),
    ),
)

train_cfg = dict(
    type='EpochBasedTrainLoop',
    max_epochs=dict(per_step=[7, 12]),
    val_interval=100,
)  # so only after the last epoch
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='Adam', lr=dict(per_step=[1e-3, 5e-4])),
    paramwise_cfg=dict(
        custom_keys={
            'backbone': dict(lr_mult=0.1),
            # New rows start from zero, and train for few iterations.
            'bbox_head.heatmap_head.2': dict(
                lr_mult=dict(per_step=[1.0, 30.0])
            ),
            # Sizes span tens of cells, which requires larger weights.
            'bbox_head.wh_head.2': dict(lr_mult=3.0),
        }
    ),
)
param_scheduler = [
    dict(
        type='LinearLR',
        start_factor=0.04,
        by_epoch=False,
        end=dict(per_step=[100, 10]),
    ),
    dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False),
]
