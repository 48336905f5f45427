import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdet_cl import InputError, Scenario
from mmdet_cl.annotations import Annotations, Box, ImageRecord, select_step
from mmdet_cl.structures.scenario import PROTOCOLS

LETTERS = list('abcdef')


@pytest.mark.parametrize(
    'steps', ['2+1+1+2', '2 + 1x2 + 2', '2+1×2+2', [2, 1, 1, 2], (2, '1x2', 2)]
)
def test_step_notations_are_equivalent(steps):
    assert Scenario(steps, LETTERS).steps == (
        ('a', 'b'),
        ('c',),
        ('d',),
        ('e', 'f'),
    )


def test_steps_may_name_their_classes():
    scenario = Scenario([['dog', 'cat'], ['ant'], ['bee']])
    assert scenario.old_classes(2) == ('dog', 'cat', 'ant')
    assert scenario.new_classes(1) == ('ant',)
    assert scenario.seen_classes(1) == ('dog', 'cat', 'ant')
    assert Scenario.build(scenario.to_dict()).steps == scenario.steps


@pytest.mark.parametrize(
    'protocol, steps, labelled',
    [
        ('disjoint', [0], 'cd'),
        ('disjoint-latest', [1], 'cd'),
        ('sequential', [1], 'abcd'),
        ('overlapped', [0, 1], 'cd'),
        ('cumulative', [0, 1, 2], 'abcd'),
    ],
)
def test_protocols_on_an_image_of_steps_0_and_1(protocol, steps, labelled):
    scenario = Scenario('2x3', LETTERS, protocol)
    assert [s for s in range(3) if scenario.selects_image(s, 'adz')] == steps
    assert scenario.get_labelled_classes(1) == tuple(labelled)
    assert not any(scenario.selects_image(s, 'z') for s in range(3))


@st.composite
def draw_steps(draw):
    """Draw a permutation of the letters, partitioned into steps."""
    order = draw(st.permutations(LETTERS))
    cuts = [0, *sorted(draw(st.sets(st.integers(1, 5)))), 6]
    return [order[a:b] for a, b in zip(cuts, cuts[1:])]


# Objects as (name, difficult). No step has 'z'.
objects = st.tuples(st.sampled_from([*LETTERS, 'z']), st.booleans())


@pytest.mark.parametrize('protocol', PROTOCOLS)
@given(draw_steps(), st.lists(st.lists(objects, max_size=4), max_size=8))
def test_each_protocol_matches_its_definition(protocol, steps, labels):
    images = [
        ImageRecord(i, '', 9, 9, [Box(n, (0, 0, 1, 1), d) for n, d in rows])
        for i, rows in enumerate(labels)
    ]
    data = Annotations('', 'voc', images, LETTERS, {})
    scenario, used = Scenario(steps, protocol=protocol), []

    def find_images(steps):
        expected = {(name, False) for names in steps for name in names}
        return {i for i, rows in enumerate(labels) if expected & set(rows)}

    for k, new in enumerate(steps):
        earlier, current, later = map(
            find_images, (steps[:k], [new], steps[k + 1 :])
        )
        seen = sum(steps[: k + 1], [])
        ids, names = {
            'disjoint': (current - earlier, new),
            'disjoint-latest': (current - later, new),
            'sequential': (current - later, seen),
            'overlapped': (current, new),
            'cumulative': (current | earlier, seen),
            'all': (range(len(labels)), seen),
        }[protocol]
        selected = select_step(data, scenario, k)
        # So no label of a later step leaks, and no expected label is lost.
        assert {
            x.id: [(b.name, b.ignore) for b in x.boxes] for x in selected
        } == {i: [row for row in labels[i] if row[0] in names] for i in ids}
        used += [image.id for image in selected]
    if protocol in ('disjoint', 'disjoint-latest', 'sequential'):
        assert sorted(used) == sorted(find_images(steps))


@pytest.mark.parametrize(
    'cfg, message',
    [
        (dict(steps='2+1', classes=list('aba')), "repeats the class 'a'"),
        (dict(steps='2+2', classes=list('abc')), 'add up to 4 .* there are 3'),
        (dict(steps='1x999999999999', classes=list('abc')), 'add up to'),
        (dict(steps='3+0', classes=list('abc')), 'Cannot read the steps'),
        (dict(steps='2-1', classes=list('abc')), 'Cannot read the steps'),
        (dict(steps=3, classes='abc'), 'needs `classes`'),
        (dict(steps=2, classes=['a', 7]), 'non-empty string, but got 7'),
        (dict(steps=[['a']], classes=['a']), 'leave out `classes`'),
        (dict(steps=[['a']], protocol='overlaped'), "mean 'overlapped'"),
        (dict(steps=[['a']], protocl='x'), "mean 'protocol'"),
    ],
)
def test_invalid_scenarios_raise(cfg, message):
    with pytest.raises(InputError, match=message):
        Scenario.build(cfg)


@pytest.mark.parametrize('step', [-1, 2, '1', 1.0])
def test_a_step_must_exist(step):
    with pytest.raises(InputError, match='steps 0 to 1'):
        Scenario('3+3', LETTERS).new_classes(step)
