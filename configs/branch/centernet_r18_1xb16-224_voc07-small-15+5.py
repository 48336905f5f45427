# The base model and the schedule of `auto`, so that the two can be compared.
_base_ = '../auto/centernet_r18_1xb16-224_voc07-small-15+5.py'

continual = dict(method=dict(name='branch'))
