# The published network. The scenario sets `num_classes`.
model = dict(
    type='YOLOv2',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[0, 0, 0],
        std=[255, 255, 255],
        bgr_to_rgb=True,
        pad_size_divisor=32,
        non_blocking=True,
    ),
    backbone=dict(type='Darknet19'),
    neck=dict(type='PassthroughNeck'),
    bbox_head=dict(
        type='YOLOv2Head',
        in_channels=1024,
        # darknet's anchors for VOC, in pixels.
        anchors=[
            (42.3072, 55.4064),
            (102.168, 128.30208),
            (161.78784, 259.16544),
            (303.07584, 154.89696),
            (359.5648, 320.2272),
        ],
    ),
)
