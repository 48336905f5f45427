# Learning without Forgetting: the plain loss, and every old output distilled.
method = dict(
    terms=dict(
        det=dict(type='DetectionTerm'),
        distill=dict(type='OutputDistillationTerm', distance='mse'),
    ),
    scaled_terms=['distill'],
)
