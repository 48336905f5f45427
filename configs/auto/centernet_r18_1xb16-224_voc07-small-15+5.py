# GT′'s config and base model, with a second step for `auto`. The frozen
# backbone makes iterations cheaper, so the schedule is longer.
_base_ = '../gt_prime/centernet_r18_1xb16-224_voc07-small-15+5.py'

continual = dict(method=dict(name='auto'))
model = dict(backbone=dict(frozen_stages=dict(_delete_=True, per_step=[2, 4])))
train_cfg = dict(max_epochs=dict(per_step=[7, 20]))
optim_wrapper = dict(
    optimizer=dict(lr=dict(per_step=[1e-3, 3e-3])),
    paramwise_cfg=dict(
        custom_keys={
            'bbox_head.heatmap_head.2': dict(
                lr_mult=dict(per_step=[1.0, 5.0])
            ),
            'bbox_head.wh_head.2': dict(
                lr_mult=dict(_delete_=True, per_step=[3.0, 1.0])
            ),
        }
    ),
)
