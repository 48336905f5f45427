# Eq. 7 of the GT′ paper, with the weights of its section 4.3.
method = dict(
    terms=dict(
        det=dict(type='DetectionTerm', new_only=True, weight=1.0),
        gt_prime=dict(
            type='GTPrimeTerm',
            assigner=dict(score_thr=0.2, iou_thr=0.8, max_per_img=50),
            weight=1.0,
        ),
        distill=dict(type='OutputDistillationTerm', weight=0.3),
    ),
    scaled_terms=['distill'],
)
