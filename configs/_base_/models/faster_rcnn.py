# mmdet's Faster R-CNN, with a box head that can reserve output nodes.
_base_ = 'mmdet::_base_/models/faster-rcnn_r50_fpn.py'

model = dict(
    backbone=dict(init_cfg=dict(checkpoint='hf-hub:timm/resnet50.tv_in1k')),
    roi_head=dict(
        bbox_head=dict(type='ReservedShared2FCBBoxHead', num_classes=None)
    ),
)
