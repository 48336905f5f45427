"""A fix for mmdet 3.3.0's ``SSDHead``, which cannot predict."""

from mmdet.models.dense_heads import SSDHead

# Its `predict` reads `loss_cls`, which it never sets. A property, since a
# class attribute would hide the submodule of a subclass that does set it.
SSDHead.loss_cls = property(lambda head: head._modules.get('loss_cls'))
