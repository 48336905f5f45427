"""``write_summary`` and its report, on models with known detections."""

import json

import lxml.html
import numpy as np
import pytest
import torch
from helpers import write_image
from mmengine.config import Config
from mmengine.structures import InstanceData

from mmdet_cl.annotations import Annotations, Box, Detections, ImageRecord
from mmdet_cl.engine.addition.outputs import write_summary
from mmdet_cl.engine.inference import build_test_pipeline
from mmdet_cl.evaluation import compute_retention
from mmdet_cl.evaluation.thresholds import compute_threshold_curves
from mmdet_cl.reporting.addition import format_plan, format_summary
from mmdet_cl.reporting.inspection import render_addition

BBOX = (10, 10, 50, 50)


class FixedDetector(torch.nn.Linear):
    """Detects ``BBOX`` with each (label, score) of the image's index."""

    def __init__(self, *images):
        super().__init__(1, 1)
        self.images = images

    def test_step(self, batch):
        for sample in batch['data_samples']:
            rows = torch.tensor(self.images[sample.img_id]).reshape(-1, 2)
            sample.pred_instances = InstanceData(
                labels=rows[:, 0].long(),
                scores=rows[:, 1].float(),
                bboxes=torch.tensor(BBOX).float().expand(len(rows), 4),
            )
        return batch['data_samples']


@pytest.fixture
def summarize(tmp_path):
    """Return a function of each image's class, and both models' outputs."""
    steps = [dict(type='LoadImageFromFile'), dict(type='PackDetInputs')]
    cfg = Config(dict(test_dataloader=dict(dataset=dict(pipeline=steps))))

    def run_summary(names, before, after, **header):
        images = []
        for index, name in enumerate(names):
            write_image(path := tmp_path / f'<u>{index}.jpg')
            boxes = [Box(name, BBOX)] if name else []
            images.append(ImageRecord(index, str(path), 100, 80, boxes))
        summary = write_summary(
            tmp_path,
            dict(score_thr=0.3, held_back=False, new_classes=[]) | header,
            (FixedDetector(*before), FixedDetector(*after)),
            images,
            pipeline=build_test_pipeline(cfg),
        )
        assert json.loads((tmp_path / 'summary.json').read_text()) == summary
        page = lxml.html.parse(summary['report']).getroot()
        return summary, ' '.join(format_summary(summary).split()), page

    return run_summary


def get_captions(page, gallery):
    path = f'//h2[@id="{gallery}"]/following-sibling::div[1]//figcaption'
    return [caption.text_content() for caption in page.xpath(path)]


def test_report_shows_each_error_and_escapes_names(summarize):
    name = '<script>$\\frac$'
    summary, text, page = summarize(
        [name, name, None],
        [[(0, 0.8)], [], []],
        [[(1, 0.9)], [(1, 0.2)], [(1, 0.5)]],
        method='branch',
        old_classes=['cat'],
        new_classes=[name],
    )
    # At 0.20 or less, F1 is 4/5; above, it is at most 2/3.
    assert summary['thresholds'][name]['score_thr'] == 0.11
    assert f'New: {name} 2 83.3 50.0 50.0 100.0 0.11' in text
    assert summary['retention']['status'] == 'frozen'
    assert get_captions(page, 'false_positives') == [
        f'{name} 0.50, matches no label<u>2.jpg'
    ]
    assert get_captions(page, 'misses') == [f'{name} scores only 0.20<u>1.jpg']
    assert get_captions(page, 'changes') == [
        f'cat 0.80 → absent, on an object labelled {name}<u>0.jpg'
    ]
    cells = page.xpath('//tr[th="New objects"]/td')
    assert [x.text_content() for x in cells] == [
        '0 → 1', '1 → 0', '0 → 0', '1 → 1',
    ]  # fmt: skip
    assert not page.xpath('//script | //u')
    assert all(x.startswith(('#', 'data:')) for x in page.xpath('//@href'))


def test_improved_classes_are_apart_from_the_old_ones(summarize):
    summary, text, page = summarize(
        ['ox', 'ox', 'cat', None],
        [[(1, 0.9)], [(0, 0.9)], [(0, 0.9)], [(1, 0.5)]],
        [[(1, 0.9)], [(1, 0.9)], [(0, 0.9)], []],
        method='branch',
        old_classes=['cat', 'ox'],
        improved_classes=['ox'],
    )
    assert 'Improved: ox, before 2 50.0 50.0 50.0 50.0 –' in text
    assert 'Improved: ox, after 2 100.0 100.0 100.0 0.0 0.46' in text
    assert list(summary['old_after']['classes']) == ['cat']
    assert summary['old_before'] == summary['old_after']
    assert summary['false_positives'] is None and 'NOT MEASURED' not in text
    assert page.findtext('.//h1') == "Improved 'ox'"


def test_negatives_without_labels_give_only_false_positive_rates(summarize):
    summary, text, page = summarize(
        [None] * 4,
        [[(1, 0.9)]] * 3 + [[]],
        [[(1, 0.9)]] + [[]] * 3,
        method='branch',
        epochs=0,
        tested_on_negatives=True,
        old_classes=['cat', 'ox'],
        improved_classes=['ox'],
    )
    assert 'ox, before 0 – – – 75.0 Improved: ox, after 0 – – – 25.0' in text
    warning = "AP and recall are NOT MEASURED for 'ox'"
    assert warning in text and warning in page.find('.//aside').text_content()
    assert 'the negatives that were just learned' in text
    assert format_plan(summary) == (
        "Improving 'ox' with branch, without training."
    )


def test_merge_reports_lost_agreement_as_damage(summarize):
    summary, text, page = summarize(
        ['ox'] + [None] * 4,
        [[(2, 0.9)]] + [[(0, 0.9)]] * 4,
        [[(2, 0.9)], [(0, 0.9)], [], [], []],
        method='merge',
        model_labelled_test_images=4,
        old_classes=['cat', 'dog', 'ox'],
        improved_classes=['ox'],
    )
    assert summary['retention'] == dict(
        status='damaged', damaged_classes=['cat'], unverified_classes=['dog']
    )
    assert 'Added: ox, composite 1 100.0' in text
    assert 'Added: ox, merged 1 100.0' in text
    assert '4 of the test images have no labels but' in text
    assert 'merging lost 75.0% of those detections' in text
    assert "DAMAGED: it lost AP or recall on 'cat'" in text
    assert page.find('.//aside').get('class') == 'damaged'


def test_a_same_network_method_names_what_would_measure_it(summarize):
    summary, text, _ = summarize(
        ['ox'],
        [[]],
        [[(1, 0.9)]],
        method='finetune',
        old_classes=['cat'],
        new_classes=['ox'],
    )
    assert summary['retention']['status'] == 'unmeasured'
    assert "Forgetting is NOT MEASURED for 1 of 1 old classes ('cat')" in text
    assert '--val, or run `mmdet-cl evaluate`' in text


def render_wrong_detections(path, count):
    """Render a report on ``count`` classes, each with one wrong detection."""
    classes = [f'class {index}' for index in range(count)]
    images = [
        ImageRecord(index, str(path), 100, 80, [Box(name, BBOX)])
        for index, name in enumerate(classes)
    ]
    annotations = Annotations('', 'coco', images, classes, {})
    indices, bboxes = np.arange(count), np.tile(np.float32(BBOX), (count, 1))
    before = Detections(indices, indices // 2, bboxes, np.full(count, 0.9))
    after = before._replace(labels=indices[::-1])
    curves = compute_threshold_curves(annotations, after, classes)
    old, new = classes[: count // 2], classes[count // 2 :]
    summary = dict(
        compute_retention(annotations, before, after, old, new, 0.3),
        **dict.fromkeys(('method', 'checkpoint', 'held_back', 'val_images')),
        thresholds=dict.fromkeys(classes),
        retention=dict(status='frozen'),
        score_thr=0.3,
        old_classes=old,
        new_classes=new,
        improved_classes=[],
    )
    return render_addition(summary, annotations, before, after, curves)


def test_report_does_not_grow_with_classes_or_images(tmp_path):
    write_image(path := tmp_path / 'image.jpg')
    small, large = (render_wrong_detections(path, x) for x in (250, 1000))
    assert large.count(b'<figure>') == 24 + 3 * 12
    assert len(large) < 1.02 * len(small)
