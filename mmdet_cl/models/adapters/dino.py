"""The adapter of DINO."""

from collections.abc import Sequence
from typing import NamedTuple

from mmdet.registry import TASK_UTILS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor

from ...structures.box_batch import BoxBatch
from ...utils.precision import disable_autocast
from .base import (
    MASKED_LOGIT,
    NEW_CLASS_BIAS,
    ClassRows,
    HeadAdapter,
    HeadOutputs,
    build_data_samples,
    get_unlabelled_class_mask,
)


class _Context(NamedTuple):
    encoded: dict
    decoder_inputs: dict
    references: Tensor | None = None


@TASK_UTILS.register_module()
class DINOHeadAdapter(HeadAdapter):
    """DINO. Logits are (B, classes, queries); ``bbox`` is (B, 4, queries).

    Queries start from the teacher's boxes, so a student without a teacher has
    none. The encoder runs once. The decoder runs again for each loss, since
    denoising queries depend on the targets. All layers run in float32, which
    deformable attention requires for its coordinates.
    """

    has_maps = False

    def class_rows(self) -> dict[str, ClassRows]:
        embedding = self.model.dn_query_generator.label_embedding
        return self.get_layer_rows(
            self.head.cls_branches, ClassRows(NEW_CLASS_BIAS)
        ) | self.get_layer_rows(embedding, ClassRows(0))

    def _run_encoder(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        feats = [x.float().contiguous() for x in feats]
        encoder_inputs, decoder_inputs = self.model.pre_transformer(
            feats, [DetDataSample(metainfo=meta) for meta in metas]
        )
        context = _Context(
            self.model.forward_encoder(**encoder_inputs), decoder_inputs
        )
        return HeadOutputs([], {}, dict(neck=feats), metas, context)

    def _run_decoder(self, context: _Context, **queries: object) -> tuple:
        """Return each layer's (B, queries, classes) logits and boxes."""
        return self.head(
            **self.model.forward_decoder(**context.decoder_inputs | queries)
        )

    def _predict_at(
        self, outputs: HeadOutputs, references: Tensor
    ) -> HeadOutputs:
        context = outputs.context._replace(references=references)
        embedding = self.model.query_embedding.weight
        logits, boxes = self._run_decoder(
            context,
            query=embedding.repeat(len(references), 1, 1),
            memory=context.encoded['memory'],
            reference_points=references,
        )
        return outputs._replace(
            logits=[logits[-1].mT],
            regression=dict(bbox=[boxes[-1].mT]),
            context=context,
        )

    def forward(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        with disable_autocast(feats[0].device):
            outputs = self._run_encoder(feats, metas)
            queries, _ = self.model.pre_decoder(**outputs.context.encoded)
            return self._predict_at(outputs, queries['reference_points'])

    def forward_train(
        self,
        feats: Sequence[Tensor],
        metas: list[dict],
        teacher: HeadOutputs | None,
    ) -> HeadOutputs:
        with disable_autocast(feats[0].device):
            outputs = self._run_encoder(feats, metas)
            if teacher is None:
                return outputs
            return self._predict_at(outputs, teacher.context.references)

    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        samples = build_data_samples(outputs.metas, boxes, ignored)
        queries, head_inputs = self.model.pre_decoder(
            **outputs.context.encoded, batch_data_samples=samples
        )
        logits, bboxes = self._run_decoder(outputs.context, **queries)
        mask = get_unlabelled_class_mask(
            boxes, len(samples), self.head.num_classes, first_class
        )[:, None]
        return self.head.loss_by_feat(
            logits.masked_fill(mask, MASKED_LOGIT),
            bboxes,
            head_inputs['enc_outputs_class'].masked_fill(mask, MASKED_LOGIT),
            head_inputs['enc_outputs_coord'],
            [sample.gt_instances for sample in samples],
            outputs.metas,
            head_inputs['dn_meta'],
        )

    def decode(
        self, outputs: HeadOutputs, max_per_img: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        # One label per query, or its box would be a target more than once.
        scores, labels = outputs.logits[0].sigmoid().max(dim=1)
        scores, indices = scores.topk(min(max_per_img, scores.size(1)))
        boxes = outputs.regression['bbox'][0].mT
        boxes = boxes.take_along_dim(indices[..., None], dim=1)
        sizes = [meta['img_shape'][1::-1] * 2 for meta in outputs.metas]
        bboxes = bbox_cxcywh_to_xyxy(boxes) * boxes.new_tensor(sizes)[:, None]
        return bboxes, labels.gather(1, indices), scores
