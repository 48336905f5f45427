# Freeze the previous model, and add a branch whose detections are verified.
method = dict(
    branch=dict(
        shared='auto',
        keep_old_labels=False,
        verifier=dict(
            type='NearestNeighborVerifier',
            checkpoint='hf-hub:facebook/dinov2-small',
        ),
    )
)
