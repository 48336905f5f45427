# Sparse and disentangled representations, reconstructed for detection. KD1
# distils the heatmap alone.
method = dict(
    base_terms=dict(prototypes=dict(type='PrototypeTerm', gather_only=True)),
    terms=dict(
        # The equivalent of SDR's unbiased cross-entropy in a sigmoid head.
        det=dict(type='DetectionTerm', new_only=True),
        distill=dict(
            type='OutputDistillationTerm', outputs=['logits'], distance='mse'
        ),
        prototypes=dict(
            type='PrototypeTerm',
            part_weights=dict(
                matching=1e-2, attraction=1e-3, repulsion=1e-3, sparsity=1e-3
            ),
        ),
    ),
    scaled_terms=['distill', 'prototypes'],
)
