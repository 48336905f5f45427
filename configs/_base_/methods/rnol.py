# Reserve output nodes in step 0, and claim them later, with the old data.
method = dict(
    reserve=True,
    protocol='cumulative',
    terms=dict(det=dict(type='DetectionTerm')),
)
