# Sized for two CPU cores.
_base_ = [
    '../_base_/models/faster_rcnn.py',
    '../_base_/datasets/voc07_small.py',
    '../_base_/voc_scenario.py',
    '../_base_/runtime.py',
]

continual = dict(
    scenario=dict(steps='19+1', protocol='cumulative'),
    method=dict(name='rnol'),
    curve=[50, 150, 300, 444, 888],
)

model = dict(
    backbone=dict(
        depth=18,
        out_indices=(2, 3),
        frozen_stages=3,
        norm_cfg=dict(requires_grad=False),
        init_cfg=dict(checkpoint='hf-hub:timm/resnet18.tv_in1k'),
    ),
    neck=dict(in_channels=[256, 512], out_channels=96, num_outs=2),
    rpn_head=dict(
        in_channels=96,
        feat_channels=96,
        anchor_generator=dict(scales=[2, 3.5, 6], strides=[16, 32]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            roi_layer=dict(output_size=4, sampling_ratio=1),
            out_channels=96,
            featmap_strides=[16, 32],
        ),
        bbox_head=dict(in_channels=96, fc_out_channels=256, roi_feat_size=4),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=64)),
        rpn_proposal=dict(nms_pre=200, max_per_img=100),
        rcnn=dict(sampler=dict(num=48)),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=200, max_per_img=100), rcnn=dict(score_thr=0.01)
    ),
)

# Stretched to a square, to avoid computing on padding.
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='Resize', scale=(256, 256)),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(256, 256)),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(batch_size=8, dataset=dict(pipeline=train_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))

train_cfg = dict(
    type='EpochBasedTrainLoop',
    max_epochs=dict(per_step=[3, 1]),
    val_interval=100,  # so only after the last epoch
)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=8e-4, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.04, by_epoch=False, end=50),
    dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False),
]
