_base_ = './centernet_r50_1xb32-512-70e_coco-40+40.py'

continual = dict(scenario=dict(steps='70+10'))
