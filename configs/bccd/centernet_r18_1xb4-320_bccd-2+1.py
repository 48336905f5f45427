_base_ = [
    '../_base_/models/centernet.py',
    '../_base_/bccd.py',
    '../_base_/runtime.py',
]

model = dict(
    backbone=_base_.backbone,
    neck=dict(
        type='TopDownNeck',
        in_channels=(128, 256),
        feat_channels=64,
        out_channels=64,
    ),
    bbox_head=dict(in_channels=64, heatmap_prior=0.02),
    test_cfg=dict(flip_test=False),
)

val_cfg = val_evaluator = None
test_evaluator = dict(metric='area')
