# Expand the class layers, with no reserved nodes, and use the plain loss.
method = dict(terms=dict(det=dict(type='DetectionTerm')), reserve=False)
