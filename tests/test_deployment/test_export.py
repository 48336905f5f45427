"""`export`, from a config and a checkpoint to a file that runs."""

import json
from pathlib import Path

import mmcv
import onnx
import pytest
import torch
from export_helpers import (
    CLASSES,
    OWN,
    ZOO,
    assert_file_matches,
    build_config,
    run_file,
    save_detector,
    write_images,
)
from helpers import build_stock_config
from mmdet.registry import MODELS
from onnx.reference import ReferenceEvaluator

from mmdet_cl.apis import onnx_export
from mmdet_cl.apis.onnx_export import export
from mmdet_cl.deployment import graph, preprocessing
from mmdet_cl.deployment.sample_images import generate_image
from mmdet_cl.deployment.support import SUPPORTED_HEADS
from mmdet_cl.deployment.verification import (
    CheckSummary,
    MismatchError,
    compare_detections,
)
from mmdet_cl.reporting.export import format_export
from mmdet_cl.utils.errors import InputError, InputWarning

QUICK_HEADS = (
    'ContinualCenterNetHead', 'RetinaHead', 'TOODHead',
    'YOLOv2Head', 'YOLOV3Head', 'YOLOXHead',
)  # fmt: skip


@pytest.fixture
def yolo(tmp_path):
    return save_detector(tmp_path, build_config('YOLOv2Head'))


def test_every_supported_head_has_a_config():
    assert {*ZOO, *OWN} == set(SUPPORTED_HEADS)


@pytest.mark.parametrize(
    'head_name',
    [
        pytest.param(x, marks=() if x in QUICK_HEADS else pytest.mark.slow)
        for x in SUPPORTED_HEADS
    ],
)
def test_file_predicts_as_pytorch(head_name, tmp_path, monkeypatch):
    arguments = save_detector(tmp_path, build_config(head_name))
    predict = graph.predict_tensors

    def predict_without_detections(detector, inputs, sample):
        # A trace of an image without detections must hold for the others.
        # The tracer does not record writes through NumPy.
        head = detector.model.bbox_head
        decode = head.predict_by_feat

        def decode_background(*outputs, **kwargs):
            for scores in outputs[2 if head_name == 'YOLOv2Head' else 0]:
                scores.detach().numpy().fill(0 if is_probability else -30)
            return decode(*outputs, **kwargs)

        is_probability = head_name in ('CenterNetHead', 'TOODHead')
        with monkeypatch.context() as context:
            context.setattr(head, 'predict_by_feat', decode_background)
            return predict(detector, inputs, sample)

    monkeypatch.setattr(graph, 'predict_tensors', predict_without_detections)
    write_images(tmp_path)
    result = export(*arguments, images=tmp_path)
    assert result['file'] == str(tmp_path / 'model.onnx')
    assert result['check']['detection_count'] >= 20


def test_file_matches_ordinary_inference(tmp_path):
    arguments = save_detector(tmp_path, build_config('GFLHead'))
    result = export(*arguments)
    assert result['check']['source'] == 'generated'
    assert_file_matches(result['file'], *arguments, write_images(tmp_path))


def test_file_is_standard_and_names_its_classes(yolo, tmp_path):
    images = write_images(tmp_path / 'images' / 'nested')
    (tmp_path / 'images' / '._0.png').write_text('macOS metadata')
    result = export(*yolo, tmp_path / 'a/b.onnx', images=tmp_path / 'images')
    assert json.loads(json.dumps(result)) == result
    assert result['classes'] == list(CLASSES)
    assert 'on 2 of your images' in format_export(result)
    proto = onnx.load(tmp_path / 'a/b.onnx')
    onnx.checker.check_model(proto, full_check=True)
    assert [(x.domain, x.version) for x in proto.opset_import] == [('', 19)]
    metadata = {x.key: x.value for x in proto.metadata_props}
    assert json.loads(metadata['classes']) == list(CLASSES)
    # With none of its operators replaced, onnx.reference gives the same.
    image = mmcv.imread(images[0], channel_order='rgb')
    outputs = ReferenceEvaluator(proto).run(None, dict(image=image))
    summary = CheckSummary()
    compare_detections(
        map(torch.tensor, outputs), run_file(proto, image), 100, summary
    )
    assert summary.detection_count >= 20


def test_uses_the_test_set(yolo, tmp_path):
    images = [
        dict(id=index, file_name=str(path), width=1, height=1)
        for index, path in enumerate(write_images(tmp_path))
    ]
    labels = dict(images=images, annotations=[], categories=[])
    (tmp_path / 'test.json').write_text(json.dumps(labels))
    options = dict(ann_file=str(tmp_path / 'test.json'), test_mode=True)
    options.update(data_prefix=dict(img=''))
    result = export(*yolo, cfg_options={'test_dataloader.dataset': options})
    assert result['check']['source'] == 'test set'
    assert result['check']['image_count'] == 2


def test_warns_without_detections(yolo):
    with pytest.warns(InputWarning, match='only its raw outputs'):
        result = export(*yolo, cfg_options={'model.test_cfg.score_thr': 1.0})
    assert format_export(result).endswith('detections: 0')
    outputs = run_file(onnx.load(result['file']), generate_image(50, 60))
    assert [x.shape for x in outputs] == [(0, 4), (0,), (0,)]


def scale_weights(proto):
    tensor = next(x for x in proto.graph.initializer if 'conv_reg' in x.name)
    values = onnx.numpy_helper.to_array(tensor) * 1.02
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))


def disable_nms(proto):
    (node,) = (x for x in proto.graph.node if x.op_type == 'NonMaxSuppression')
    threshold = onnx.numpy_helper.from_array(torch.ones(1).numpy(), 'one')
    proto.graph.initializer.append(threshold)
    node.input[3] = 'one'


@pytest.mark.parametrize(
    'corrupt, score_thr, message',
    [
        (scale_weights, 1.0, 'output 1 of the heads differs'),
        (disable_nms, 0.01, 'are extra'),
    ],
)
def test_wrong_graph_leaves_no_file(
    corrupt, score_thr, message, yolo, tmp_path, monkeypatch
):
    def convert_wrongly(*args):
        corrupt(proto := graph.convert_detector(*args))
        return proto

    monkeypatch.setattr(onnx_export, 'convert_detector', convert_wrongly)
    with pytest.raises(InputError, match=message):
        export(*yolo, cfg_options={'model.test_cfg.score_thr': score_thr})
    assert [x.name for x in tmp_path.iterdir()] == ['model.pth']


def test_wrong_preprocessing_fails_the_check(yolo, monkeypatch):
    monkeypatch.setattr(
        preprocessing, '_get_pixel_centers', lambda n: torch.arange(n).double()
    )
    with pytest.raises(InputError, match='the preprocessed image differs'):
        export(*yolo)


@pytest.mark.parametrize(
    'row, is_accepted',
    [
        ([0.05, 0, 10, 10, 0.9005, 1], True),
        ([0.2, 0, 10, 10, 0.9, 1], False),
        ([0, 0, 10, 10, 0.902, 1], False),
        ([0, 0, 10, 10, 0.9, 2], False),
        ([0, 0, 10, 10, torch.nan, 1], False),
    ],
)
def test_comparison_tolerances(row, is_accepted):
    def split_rows(*rows):
        table = torch.tensor(rows)
        return table[:, :4], table[:, 4], table[:, 5]

    # The weak detection is missing, as if it had crossed the threshold.
    expected = split_rows([0, 0, 10, 10, 0.9, 1], [5, 5, 9, 9, 0.01, 1])
    summary = CheckSummary()
    if is_accepted:
        compare_detections(split_rows(row), expected, 500, summary)
        assert (summary.detection_count, summary.unmatched_count) == (2, 1)
        assert summary.max_box_error == pytest.approx(0.05)
    else:
        with pytest.raises(MismatchError, match='2 detections are missing'):
            compare_detections(split_rows(row), expected, 500, summary)


def test_refuses_other_detectors(tmp_path):
    cfg = build_stock_config('faster-rcnn')
    with pytest.raises(InputError, match='Cannot export FasterRCNN. '):
        export(*save_detector(tmp_path, cfg, MODELS.build(cfg.model)))
    assert not (tmp_path / 'model.onnx').exists()


def test_refuses_wrong_paths(yolo, tmp_path):
    with pytest.raises(InputError, match='must be an .onnx file'):
        export(*yolo, yolo[1])
    with pytest.raises(InputError, match='absent: no such image'):
        export(*yolo, images=tmp_path / 'absent')
    with pytest.raises(InputError, match='holds no images'):
        export(*yolo, images=tmp_path)
    for content in ('', 'text'):
        (tmp_path / 'broken.jpg').write_text(content)
        with pytest.raises(InputError, match='broken.jpg: cannot'):
            export(*yolo, images=tmp_path)


def test_default_output_of_a_url():
    path = onnx_export._resolve_output('https://example.com/a/b.pth', None)
    assert path == Path.cwd() / 'model.onnx'
