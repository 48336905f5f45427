# Modelling missing annotations, for R-CNNs.
method = dict(
    terms=dict(
        # In a softmax head, this is the unbiased cross-entropy.
        det=dict(type='DetectionTerm', new_only=True),
        distill=dict(type='UnbiasedDistillationTerm'),
        rpn=dict(type='RPNDistillationTerm'),
    ),
    scaled_terms=['distill'],
)
