# Ablation: no synthesised exemplars.
_base_ = './auto.py'

method = dict(terms=dict(replay=None))
