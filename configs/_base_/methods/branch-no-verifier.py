# Ablation: no encoder to download, but more false positives.
method = dict(branch=dict(verifier=None))
