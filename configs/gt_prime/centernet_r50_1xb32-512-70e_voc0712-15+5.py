# The paper's recipe. README.md in this directory lists the departures.
_base_ = [
    '../_base_/models/centernet.py',
    '../_base_/datasets/voc0712.py',
    '../_base_/voc_scenario.py',
    '../_base_/runtime.py',
]

model = dict(
    backbone=dict(
        type='ResNet',
        depth=50,
        out_indices=(3,),
        norm_eval=False,
        init_cfg=dict(
            type='Pretrained', checkpoint='hf-hub:timm/resnet50.tv_in1k'
        ),
    ),
    neck=dict(
        type='CTResNetNeck',
        in_channels=2048,
        num_deconv_filters=(256, 128, 64),
        num_deconv_kernels=(4, 4, 4),
        use_dcn=False,
    ),
    bbox_head=dict(in_channels=64),
)

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=70, val_interval=10)
optim_wrapper = dict(
    type='OptimWrapper', optimizer=dict(type='Adam', lr=1.25e-4)
)
param_scheduler = dict(type='MultiStepLR', milestones=[45, 60], gamma=0.1)

auto_scale_lr = dict(enable=False, base_batch_size=32)
