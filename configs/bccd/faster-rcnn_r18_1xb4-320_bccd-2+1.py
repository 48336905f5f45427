_base_ = [
    'mmdet::_base_/models/faster-rcnn_r50_fpn.py',
    '../_base_/bccd.py',
    '../_base_/runtime.py',
]

model = dict(
    backbone=_base_.backbone,
    neck=dict(in_channels=[128, 256], out_channels=64, num_outs=2),
    rpn_head=dict(
        in_channels=64,
        feat_channels=64,
        anchor_generator=dict(scales=[2.7, 6], ratios=[1.0], strides=[8, 16]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            roi_layer=dict(output_size=4, sampling_ratio=1),
            out_channels=64,
            featmap_strides=[8, 16],
            finest_scale=32,
        ),
        bbox_head=dict(in_channels=64, fc_out_channels=256, roi_feat_size=4),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=128)),
        rpn_proposal=dict(nms_pre=400, max_per_img=200),
        rcnn=dict(sampler=dict(num=96)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=400, max_per_img=200)),
)

val_cfg = val_evaluator = None
test_evaluator = dict(metric='area')
