import base64
import csv
import json
import re
from xml.etree import ElementTree

import pytest

from mmdet_cl import InputError, Scenario
from mmdet_cl.apis import report
from mmdet_cl.structures.results import summarize_ap, write_results


def build_runs(method, seed, aps, classes='abc', variant='v'):
    scenario = Scenario('1x3', list(classes))
    detections = [dict(name=classes[0], score=0.9, bbox=[1, 2, 30, 40])]
    return [
        dict(
            summarize_ap(dict(zip(classes, ap)), scenario),
            method=method,
            seed=seed,
            step=step,
            scenario=scenario.to_dict(),
            variant=variant + method,
            test_data='t',
            metric='11points',
            hardware='h',
            versions={},
            confusion={name: {classes[0]: 3, '': 1} for name in classes},
            samples=[
                dict(
                    image='samples/a.jpg',
                    width=50,
                    height=50,
                    detections=detections,
                )
            ],
        )
        for step, ap in enumerate(aps)
    ]


def write_work_dir(work_dir, runs):
    (work_dir / 'samples').mkdir(parents=True)
    (work_dir / 'samples/a.jpg').write_bytes(b'pixels')
    write_results(work_dir / 'results.json', runs)
    return work_dir


def read_csv_cells(path):
    with open(path, encoding='utf-8-sig', newline='') as file:
        return {
            (row['row'], row['method']): row for row in csv.DictReader(file)
        }


def test_reported_metrics(tmp_path):
    paths = report(
        [
            write_work_dir(
                tmp_path / 'a',
                [
                    *build_runs('m', 0, [[60], [70, 40], [50, 30, 10]]),
                    *build_runs('m', 1, [[60], [50, 40], [40, 40, 40]]),
                    *build_runs('m', 2, [[99]]),
                ],
            ),
            write_work_dir(
                tmp_path / 'b',
                build_runs('joint', 0, [[60], [60, 60], [60, 60, 60]]),
            ),
        ]
    )
    table = read_csv_cells(paths[3])
    assert {
        row: float(cell['mean'])
        for (row, method), cell in table.items()
        if method == 'm'
    } == pytest.approx(
        {
            'a': 45,
            'b': 35,
            'c': 25,
            'mAP': 35,
            'Old mAP': 45,
            'New mAP': 30,
            'F1ⁱ': (2 * 50 * 20 / 70 + 40) / 2,
            'Forgetting': ((20 + 10) / 2 + (20 + 0) / 2) / 2,
            'Average over steps': (60 + 55 + 30 + 60 + 45 + 40) / 6,
            'Gap to joint': 25,
        }
    )
    assert float(table['mAP', 'm']['spread']) == pytest.approx(50**0.5)
    assert float(table['mAP', 'unchanged']['mean']) == 20
    html, markdown, latex = (path.read_text('utf-8') for path in paths[:3])
    assert '| mAP | 20.0 ± 0.0 | 35.0 ± 7.1 | 60.0 |' in markdown
    assert r'mAP & 20.0 $\pm$ 0.0 & 35.0 $\pm$ 7.1 & 60.0 \\' in latex
    assert 'm, seed 2' in html  # listed as unfinished
    links = re.findall(r'(?:src|href)="(.{5})', html)
    assert links and all(x == 'data:' or x[0] == '#' for x in links)


def test_variants_of_one_method_are_not_averaged(tmp_path):
    aps = [[60], [70, 40], [50, 30, 10]]
    paths = report(
        [
            write_work_dir(tmp_path / v, build_runs('m', i, aps, variant=v))
            for i, v in enumerate('ab')
        ]
    )
    assert {method for _, method in read_csv_cells(paths[3])} == {
        'unchanged',
        f'm ({tmp_path / "a"})',
        f'm ({tmp_path / "b"})',
    }


def test_names_are_escaped(tmp_path):
    names = ['<script>x</script>', '=1+1|猫', r'$\bad{_}$ 5%']
    paths = report(
        [
            write_work_dir(
                tmp_path,
                build_runs('_<b>', 0, [[60], [70, 40], [50, 30, 10]], names),
            )
        ]
    )
    html, markdown, latex = (path.read_text('utf-8') for path in paths[:3])
    assert '<script' not in html and '_<b>' not in html
    assert '&lt;script&gt;x' in html
    plot = base64.b64decode(re.findall(r'svg\+xml;base64,([^"]+)', html)[-1])
    assert {*names, '_<b>'} <= set(ElementTree.fromstring(plot).itertext())
    assert (
        r'| \<script\>x\</script\> |' in markdown and r'=1+1\|猫' in markdown
    )
    assert r'\$\textbackslash{}bad\{\_\}\$ 5\%' in latex
    assert ("'=1+1|猫", '_<b>') in read_csv_cells(paths[3])


@pytest.mark.parametrize(
    'content, message',
    [
        (None, 'No such file'),
        ('{"format": 1, "ru', 'cannot read results'),
        (json.dumps(dict(format=2, runs=[])), 'Upgrade'),
        (json.dumps(dict(format=1, runs=[])), 'no runs'),
        (json.dumps(dict(format=1, runs=[{}])), "'scenario' is missing"),
    ],
)
def test_invalid_results_are_rejected(tmp_path, content, message):
    if content:
        (tmp_path / 'results.json').write_text(content)
    with pytest.raises(InputError, match=message):
        report([tmp_path])
