# All data so far, from the pretrained backbone: the upper bound.
method = dict(
    start='scratch',
    protocol='cumulative',
    reserve=False,
    terms=dict(det=dict(type='DetectionTerm')),
)
