# Common CenterNet settings. The scenario sets `num_classes`.
model = dict(
    type='ContinualCenterNet',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        non_blocking=True,
    ),
    bbox_head=dict(
        type='ContinualCenterNetHead',
        feat_channels=64,
        loss_center_heatmap=dict(type='GaussianFocalLoss', loss_weight=1.0),
        loss_wh=dict(type='L1Loss', loss_weight=0.1),
        loss_offset=dict(type='L1Loss', loss_weight=1.0),
    ),
    test_cfg=dict(
        topk=100,
        local_maximum_kernel=3,
        flip_test=True,
        nms=dict(
            type='soft_nms',
            method='gaussian',
            sigma=0.5,
            min_score=0.001,
            offset=1,
        ),
        max_per_img=100,
    ),
)
