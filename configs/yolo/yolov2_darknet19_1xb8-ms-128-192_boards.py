# Darknet-19 from random weights, on the boards of `mmdet-cl demo`.
_base_ = [
    '../_base_/models/yolov2.py',
    '../_base_/datasets/boards.py',
    '../_base_/runtime.py',
]

continual = dict(
    scenario=dict(
        steps=[['capacitor', 'chip', 'led', 'resistor', 'crystal', 'diode']]
    )
)
model = dict(
    data_preprocessor=dict(
        batch_augments=[
            dict(type='BatchSquareResize', random_size_range=(128, 192))
        ]
    ),
    neck=dict(out_channels=256, num_convs=0),
    bbox_head=dict(
        in_channels=256,
        anchors=[(17, 25), (36, 14), (32, 33)],
        loss_region=dict(warmup_images=400),
    ),
)

train_dataloader = dict(batch_size=8)
test_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=(160, 160)),
            dict(type='PackDetInputs'),
        ]
    )
)
val_cfg = val_dataloader = val_evaluator = None

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=8)
optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='Adam', lr=5e-4))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.04, by_epoch=False, end=30),
    dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False),
]
