# Elastic response distillation, for dense heads.
method = dict(
    terms=dict(
        det=dict(type='DetectionTerm', new_only=True),
        # The authors sum over images. This is their loss for a batch of 4.
        distill=dict(type='ElasticResponseTerm', weight=4.0),
    ),
    scaled_terms=['distill'],
)
