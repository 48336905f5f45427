continual = dict(
    scenario=dict(
        classes=[
            'aeroplane', 'bicycle', 'bird', 'boat', 'bottle', 'bus', 'car',
            'cat', 'chair', 'cow', 'diningtable', 'dog', 'horse', 'motorbike',
            'person', 'pottedplant', 'sheep', 'sofa', 'train', 'tvmonitor'
        ],
        steps='15+5',
        protocol='disjoint'),
    step=0,
    method=dict(name='gt-prime'),
    previous=None)
