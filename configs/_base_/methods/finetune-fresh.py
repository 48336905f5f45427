# The RNOL paper's fine-tuning, and what `load_from` does: new output layers.
_base_ = './finetune.py'

method = dict(fresh=True)
