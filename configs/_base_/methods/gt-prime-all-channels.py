# GT′ ablated: the plain loss covers the old channels too.
_base_ = './gt-prime.py'

method = dict(terms=dict(det=dict(new_only=False)))
