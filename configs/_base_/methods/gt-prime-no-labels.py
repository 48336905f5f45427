# GT′ ablated: without the GT′ term of Eq. 6.
_base_ = './gt-prime.py'

method = dict(terms=dict(gt_prime=None))
