_base_ = './sid.py'

method = dict(terms=dict(relation=dict(k=4)))
