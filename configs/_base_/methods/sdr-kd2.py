# KD2 distils the sizes too.
_base_ = './sdr.py'

method = dict(terms=dict(distill=dict(outputs=['logits', 'wh'])))
