# GT′ ablated: no IoU threshold between different classes' boxes.
_base_ = './gt-prime.py'

method = dict(
    terms=dict(gt_prime=dict(assigner=dict(iou_thr=1.0, drop_conflicts=False)))
)
