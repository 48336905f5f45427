"""YOLOv2, and the classifier that pretrains its backbone."""

import torch.nn.functional as F
from mmdet.models.detectors import SingleStageDetector
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmdet.utils import ConfigType, OptConfigType, OptMultiConfig
from mmengine.model import BaseModel
from torch import Tensor, nn

from ...utils.precision import autocast, check_precision


@MODELS.register_module()
class YOLOv2(SingleStageDetector):
    """A backbone, an optional ``PassthroughNeck`` and a ``YOLOv2Head``."""


@MODELS.register_module()
class BackboneClassifier(BaseModel):
    """A backbone with Darknet-19's last layer, averaged over the image.

    It learns the one label in each sample's ``image_labels``, and predicts
    ``pred_label``.

    Args:
        backbone: The backbone's config.
        in_channels: Channels of the backbone's last output.
        num_classes: The number of logits.
        precision: ``'auto'``, ``'bfloat16'`` or ``'float32'``.
    """

    def __init__(
        self,
        backbone: ConfigType,
        in_channels: int,
        num_classes: int,
        precision: str = 'auto',
        data_preprocessor: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(data_preprocessor, init_cfg)
        self.backbone = MODELS.build(backbone)
        self.fc = nn.Linear(in_channels, num_classes)
        self.num_classes = num_classes
        self.precision = check_precision(precision)

    def forward(
        self, inputs: Tensor, data_samples: SampleList, mode: str = 'tensor'
    ) -> dict | SampleList | Tensor:
        with autocast(self.precision, inputs.device):
            # The same as a 1x1 convolution that is pooled afterwards.
            pooled = self.backbone(inputs)[-1].mean(dim=(2, 3))
        logits = self.fc(pooled.float())
        if mode == 'loss':
            labels = [sample.image_labels[0] for sample in data_samples]
            targets = logits.new_tensor(labels).long()
            return dict(loss=F.cross_entropy(logits, targets))
        if mode == 'predict':
            for sample, label in zip(data_samples, logits.argmax(1).tolist()):
                sample.pred_label = label
            return data_samples
        return logits
