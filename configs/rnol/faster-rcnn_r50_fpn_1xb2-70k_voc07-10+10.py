_base_ = './faster-rcnn_r50_fpn_1xb2-70k_voc07-19+1.py'

continual = dict(scenario=dict(steps='10+10'))
train_cfg = dict(max_iters=dict(per_step=[70000, 30000]))
