# Soft distillation and replay of synthesised exemplars. It needs no tuning.
method = dict(
    terms=dict(
        det=dict(type='DetectionTerm', new_only=True),
        distill=dict(type='SoftDistillationTerm'),
        replay=dict(type='ReplayTerm', weight=0.33),
        small_step=dict(type='SmallStepTerm'),
    ),
    scaled_terms=['distill', 'replay'],
)
