"""Spellings of one class name: `Cat`, `cat ` and the two ways in which Unicode writes `café`."""

import collections
import unicodedata
from collections.abc import Iterable, Sequence

from cdfsl_jax import console
from cdfsl_jax.errors import abridged

_SHORTEST_WORD = 3  # in anything shorter, case has meaning: the letters A and a, the genotypes Aa and aa


def key(label: str) -> str:
    """The same for all spellings of a name."""
    tidy = " ".join(unicodedata.normalize("NFC", label).split())
    is_word = sum(map(str.isalpha, tidy)) >= _SHORTEST_WORD
    return unicodedata.normalize("NFKC", tidy).casefold().rstrip(".") if is_word else tidy


def merged(labels: Sequence[str], origin: str) -> list[str]:
    """Each name in its commonest spelling. Says which spellings it joined."""
    spellings = collections.defaultdict(list)
    for label, _ in collections.Counter(labels).most_common():
        spellings[key(label)].append(label)
    several = [names for names in spellings.values() if len(names) > 1]
    if several:
        lines = [" = ".join(map(repr, names)) for names in several]
        console.say(f"In {origin}, these spellings are read as one class:{abridged(lines)}")
    chosen = {name: unicodedata.normalize("NFC", names[0]).strip() for names in several for name in names}
    return [chosen.get(label, label) for label in labels]


def spelled_like(labels: Iterable[str], classes: Iterable[str]) -> list[str]:
    """The labels of one set in the spellings of another's classes, where it has them."""
    known = {key(name): name for name in classes}
    return [known.get(key(label), label) for label in labels]
