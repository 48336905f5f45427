"""A tree from WordNet's nouns, as in YOLO9000."""

import io
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..utils.errors import InputError, format_names
from ..utils.files import wrap_parse_errors
from .tree import WordTree

DEBIAN_DIRECTORY = '/usr/share/wordnet'
_ROOT = 'physical_entity.n.01'


@cache
def _load_wordnet(directory: str) -> Any:
    try:
        import nltk
    except ImportError:
        raise InputError(
            'Reading WordNet needs NLTK. Run: pip install nltk'
        ) from None
    if not Path(directory, 'data.noun').is_file():
        raise InputError(
            f"{directory} holds no WordNet. Install Debian's wordnet-base, or "
            'give the directory of data.noun with --wordnet.'
        )

    class Reader(nltk.corpus.reader.WordNetCorpusReader):
        """A reader that skips two unneeded files, which Debian omits."""

        def open(self, file: str) -> Any:
            if file == 'lexnames':
                return io.StringIO(''.join(f'{i} _ 0\n' for i in range(45)))
            return super().open(file)

        def map_wn(self, version: str = '') -> None:
            pass

    nltk.data.path.append(directory)  # NLTK reads only from these paths
    with warnings.catch_warnings(), wrap_parse_errors(directory, 'WordNet'):
        warnings.filterwarnings('ignore', 'The multilingual')
        return Reader(directory, None)


def _get_depth(synset: Any) -> int | None:
    """Return the shortest distance from ``synset`` to the root, or None."""
    hypernyms = synset.hypernym_distances()
    return min((n for x, n in hypernyms if x.name() == _ROOT), default=None)


def _find_synset(wordnet: Any, word: str) -> Any:
    """Return the physical entity for a word, a sense or an ImageNet id."""
    key = word.strip().lower().replace(' ', '_')
    if len(key) == 9 and key[0] == 'n' and key[1:].isdigit():
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')  # reported below
            synsets = [wordnet.synset_from_pos_and_offset('n', int(key[1:]))]
    else:
        lemma, _, sense_number = key.partition('.n.')
        synsets = wordnet.synsets(lemma, 'n')
        if sense_number:
            synsets = [x for x in synsets if x.name() == key]
    synsets = [x for x in synsets if x is not None and _get_depth(x)]
    if not synsets:
        raise InputError(f'WordNet knows no physical thing called {word!r}.')
    if len(synsets) > 1:
        senses = '; '.join(f'{x.name()} ({x.definition()})' for x in synsets)
        raise InputError(
            f'{word!r} is ambiguous. Choose a sense, as in '
            f"'{word}={synsets[0].name()}': {senses}."
        )
    return synsets[0]


def build_wordnet_tree(
    senses: Mapping[str, str], directory: str | Path = DEBIAN_DIRECTORY
) -> WordTree:
    """Build a tree of each class's shortest path to "physical entity".

    A node's parent does not depend on the other classes, so that a later tree
    with more classes below or beside these extends this one.

    Args:
        senses: For each class, a word, a sense such as ``'cat.n.01'`` or an
            ImageNet id such as ``'n02121620'``.
        directory: The directory of WordNet's ``data.noun``.
    """
    wordnet = _load_wordnet(str(Path(directory).expanduser().resolve()))
    names: dict[Any, str] = {}
    for name, word in senses.items():
        synset = _find_synset(wordnet, word)
        if names.setdefault(synset, name) != name:
            duplicates = format_names([names[synset], name])
            raise InputError(f'{duplicates} both mean {synset.name()}.')
    parents: dict[str, str | None] = {}
    for synset in names:
        while synset and (node := names.get(synset, synset.name())):
            if node in parents:
                break
            hypernyms = synset.hypernyms() + synset.instance_hypernyms()
            depth, _, synset = min(
                (depth, x.name(), x)
                for x in hypernyms
                if (depth := _get_depth(x)) is not None
            )
            synset = synset if depth else None
            parents[node] = synset and names.get(synset, synset.name())
    return WordTree(parents, 'The tree from WordNet')
