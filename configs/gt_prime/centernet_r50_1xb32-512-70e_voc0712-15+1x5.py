_base_ = './centernet_r50_1xb32-512-70e_voc0712-15+5.py'

continual = dict(scenario=dict(steps='15+1x5'))
