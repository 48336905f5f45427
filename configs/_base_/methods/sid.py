# Selective and inter-related distillation with k = 2, reconstructed.
method = dict(
    terms=dict(
        det=dict(type='DetectionTerm'),
        distill=dict(
            type='OutputDistillationTerm', outputs=['logits'], distance='mse'
        ),
        hidden=dict(
            type='FeatureDistillationTerm',
            features=['heatmap', 'wh', 'offset'],
        ),
        relation=dict(type='InterRelationTerm', k=2),
        restore=dict(type='RestoreOldRowsTerm'),
    ),
    scaled_terms=['distill', 'hidden', 'relation'],
)
