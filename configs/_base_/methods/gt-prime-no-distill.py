# GT′ ablated: without the output distillation of Eq. 3.
_base_ = './gt-prime.py'

method = dict(terms=dict(distill=None))
