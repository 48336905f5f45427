# The paper's recipe. README.md in this directory lists the departures.
_base_ = [
    '../_base_/models/faster_rcnn.py',
    '../_base_/datasets/voc07.py',
    '../_base_/voc_scenario.py',
    '../_base_/runtime.py',
]

continual = dict(
    scenario=dict(steps='19+1', protocol='cumulative'),
    method=dict(name='rnol'),
    curve=[5000, 10000, 15000, 20000, 25000, 30000],
)

train_cfg = dict(
    type='IterBasedTrainLoop',
    max_iters=dict(per_step=[70000, 20000]),
    val_interval=70000,
)
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(
        type='SGD', lr=1e-3, momentum=0.9, nesterov=True, weight_decay=1e-4
    ),
)
param_scheduler = dict(
    type='MultiStepLR',
    by_epoch=False,
    milestones=dict(per_step=[[50000], [10000]]),
    gamma=0.1,
)

default_hooks = dict(checkpoint=dict(by_epoch=False, interval=5000))
log_processor = dict(by_epoch=False)
env_cfg = dict(cudnn_benchmark=False)  # batches differ in shape
