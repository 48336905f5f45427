_base_ = './faster-rcnn_r18_1xb8-256_voc07-small-19+1.py'

continual = dict(scenario=dict(steps='10+10'))
