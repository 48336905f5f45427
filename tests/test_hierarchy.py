import json
from pathlib import Path

import pytest

from mmdet_cl import InputError, apis
from mmdet_cl.cli import main
from mmdet_cl.hierarchy import WordTree, read_tree, write_tree
from mmdet_cl.hierarchy.class_tree import build_class_tree
from mmdet_cl.hierarchy.wordnet import DEBIAN_DIRECTORY

needs_wordnet = pytest.mark.skipif(
    not Path(DEBIAN_DIRECTORY, 'data.noun').exists(),
    reason="Debian's wordnet-base is not installed",
)
VOC = (
    'aeroplane bicycle bird=bird.n.01 boat=boat.n.01 bottle=bottle.n.01 '
    'bus=bus.n.01 car=car.n.01 cat=cat.n.01 chair=chair.n.01 cow=cow.n.01 '
    'diningtable=dining_table dog=dog.n.01 horse=horse.n.01 '
    'motorbike=motorcycle person=person.n.01 pottedplant=houseplant '
    'sheep=sheep.n.01 sofa train=train.n.01 tvmonitor=n04405907'
).split()


def test_yolo9000_tree_round_trip(real_data, tmp_path):
    tree = read_tree(real_data / 'darknet/9k.tree')
    assert (len(tree), tree.num_groups) == (9418, 1846)
    assert tree.get_parent_indices().count(-1) == 4
    write_tree(tmp_path / 'reloaded.tree', tree)
    reloaded = read_tree(tmp_path / 'reloaded.tree')
    assert reloaded.parents == tree.parents
    # darknet takes each run of equal parents as a group.
    parents = reloaded.get_parent_indices()
    assert 1 + sum(a != b for a, b in zip(parents, parents[1:])) == 1846
    assert all(parent < i for i, parent in enumerate(parents))


def test_ambiguous_name_raises(real_data):
    files = {k: real_data / f'darknet/9k.{k}' for k in ('tree', 'names')}
    cfg = dict(file=files['tree'], names=files['names'])
    with pytest.raises(InputError, match=r"'crane' is ambiguous.*wading bird"):
        build_class_tree(cfg, ['crane'])


@pytest.mark.parametrize(
    'text',
    [
        'animal -1\nsea lion 0\n',
        '\ufeffanimal\t-1\r\nsea  lion 0 \r\n\r\n',
        'sea lion 1\nanimal -1',
    ],
)
def test_tree_file_variants(text, tmp_path):
    (tmp_path / 'a.tree').write_bytes(text.encode())
    tree = read_tree(tmp_path / 'a.tree')
    assert tree.parents == {'animal': None, 'sea lion': 'animal'}


@pytest.mark.parametrize(
    'text, message',
    [
        ('', 'it is empty'),
        ('a -1\nb', "line 2 is 'b'"),
        ('a -1\nb 2', 'from -1 to 1'),
        ('a -1\na 0', "line 2 repeats 'a'"),
        ('a -1\nb 2\nc 1', "cycle, through 'b', 'c'"),
        (
            ''.join(f'n{i} {i - 1}\n' for i in range(102)),
            'over 100 nodes deep',
        ),
    ],
    ids=range(6),
)
def test_a_bad_tree_file(text, message, tmp_path):
    (tmp_path / 'a.tree').write_text(text)
    with pytest.raises(InputError, match=message):
        read_tree(tmp_path / 'a.tree')


@pytest.mark.parametrize(
    'cfg, message',
    [
        (dict(children=dict(a=['cat'], b=['cat'])), "under both 'a' and 'b'"),
        (dict(children=dict(a=['cat'], cat=['a'])), 'has a cycle'),
        (dict(children=dict(a='cat')), 'must be a list'),
        (dict(children=dict(a=['cats'])), "Did you mean 'cats'"),
        (dict(children=dict(a=['cat']), nodes=dict(dog='cat')), 'share the'),
        (dict(children={}, purne=False), "Did you mean 'prune'"),
        (dict(animal=['cat']), 'A tree is dict'),
    ],
)
def test_a_bad_hierarchy(cfg, message):
    with pytest.raises(InputError, match=message):
        build_class_tree(cfg, ['cat', 'dog'])


def test_classes_come_first_and_unused_nodes_are_pruned():
    children = dict(animal=['cat', 'dog', 'yak'], plant=['fern'])
    class_tree = build_class_tree(dict(children=children), ['dog', 'cat'])
    assert class_tree.words == ['dog', 'cat', 'animal']
    assert class_tree.tree.get_parent_indices() == [2, 2, -1]
    assert len(WordTree.from_children(children)) == len(class_tree.stated) == 6


@needs_wordnet
def test_the_voc_classes_in_wordnet(tmp_path, capsys):
    path = tmp_path / 'voc.tree'
    assert main(['tree', str(path), *VOC, '--json']) == 0
    paths = json.loads(capsys.readouterr().out)['paths']
    # Each has two paths to the root, and these are the shorter.
    assert paths['person'] == ['causal_agent.n.01', 'person']
    assert paths['dog'][-3:] == ['animal.n.01', 'domestic_animal.n.01', 'dog']
    assert paths['cat'][-3:] == ['carnivore.n.01', 'feline.n.01', 'cat']
    assert 'motor_vehicle.n.01' in {*paths['car']} & {*paths['motorbike']}
    class_tree = build_class_tree(dict(file=path), list(paths))
    assert len(paths) == 20 and len(class_tree.tree) == len(class_tree.stated)

    later = apis.tree(path, dict(terrier='terrier', dog='dog.n.01'))['paths']
    assert later['terrier'] == [*paths['dog'], 'hunting_dog.n.01', 'terrier']


@needs_wordnet
@pytest.mark.parametrize(
    'senses, message',
    [
        (dict(cat='cat'), r"'cat' is ambiguous.*cat\.n\.01 \(feline mammal"),
        (dict(a='flurble'), "no physical thing called 'flurble'"),
        (dict(a='honesty.n.01'), 'no physical thing'),
        (dict(a='n00000007'), 'no physical thing'),
        (dict(a='sofa', b='sofa.n.01'), 'both mean sofa.n.01'),
    ],
)
def test_unresolvable_wordnet_senses_raise(senses, message, tmp_path):
    with pytest.raises(InputError, match=message):
        apis.tree(tmp_path / 'a.tree', senses)
    assert not any(tmp_path.iterdir())
