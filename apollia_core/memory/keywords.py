"""Turns text into search terms. A term is known by its 8-byte digest.

A word gives its stem: the French one in an entry that looks French, and otherwise the English one. A query
looks for both, so a wrong guess never hides a word.

In a script written without spaces each character is a term, and so is each pair of neighbours, which finds
北京 in 北京大学. Neighbouring parts of "A-17" or "2026-03-14" make pairs as well.
"""

from __future__ import annotations

import functools
import itertools
import re
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import Stemmer

from apollia_core.memory.hashes import digest, number

_MAX_TERMS = 50_000
_LONGEST_WORD = 40  # that is stemmed, or cached
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
    "\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\uac00-\ud7af"  # Japanese syllables, Korean
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]"  # Han
)
# Accents of Latin, Greek and Cyrillic; optional vowels of Hebrew and Arabic; soft hyphen; emoji variants.
_IGNORED = re.compile("[\u0300-\u036f\u05b0-\u05bd\u064b-\u0652\u00ad\ufe00-\ufe0f]")
# Unicode does not split these.
_PLAIN_LETTERS = {"œ": "oe", "æ": "ae", "ø": "o", "ł": "l", "đ": "d", "ı": "i"}
_WORD = re.compile(r"[^\s,;?!、。，；？！]+")
_POSSESSIVE = re.compile(r"(?<=\w)['’]s\b")
_LANGUAGE_NAME = re.compile(r"(?<![\w+#])([a-z]{1,7}(?=\+\+)|[a-z](?=#))(\+\+|#)(?![a-z+#])")  # C++, F#

# Words that say little, which a small store's statistics cannot tell from the rest. They show the language.
_ENGLISH_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about am an and any are as at be been but by can could did do does for from had has have he her
        him his how i if in into is it its me my of on or our s she should so t than that the their them then
        there these they this those to was we were what when where which who whom whose why will with would
        you your""",
    )
)
_FRENCH_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a au aux avec c ce ces cet cette combien d dans de des du elle elles en est et il ils j je l la le
        les leur leurs lui m ma me mes mon n ne nos notre nous on ou par pourquoi qu quand que quel quelle
        quelles quels qui quoi s sa se ses sont sur t ta tes tu un une vos votre vous y""",
    )
)
_FUNCTION_WORDS = _ENGLISH_WORDS | _FRENCH_WORDS
_SAMPLE_CHARACTERS = 2000
_FUNCTION_WORD_WEIGHT = 0.1
_PAIR_WEIGHT = 0.5

_stemmers = threading.local()  # One must not be shared between threads.


Word = tuple[int, ...]  # The terms that it may be stored as. No entry has more than one of them.


class Query(NamedTuple):
    weights: dict[Word, float]  # For each word, and each pair.
    words: set[Word]
    key_words: set[Word]  # The same without function words, unless there is nothing else.
    runs: list[str]  # Three or more unspaced characters, whose pairs alone do not prove a match.


def terms(texts: Iterable[str]) -> Iterator[bytes]:
    """For each text, the digests of its terms, repeats included."""
    cached = functools.lru_cache(maxsize=1 << 16)(
        _digests
    )  # For this call alone, so that no word outlives it.
    for text in texts:
        sample = set(re.findall(r"\w+", text[:_SAMPLE_CHARACTERS].lower()))
        stem = _french if len(sample & _FRENCH_WORDS) > len(sample & _ENGLISH_WORDS) else _english
        words = (match[0] for match in _WORD.finditer(text))  # In Python, so that other threads get turns.
        yield b"".join([(cached if len(word) <= _LONGEST_WORD else _digests)(word, stem) for word in words])


def parse(text: str) -> Query:
    """Any string is a query: nothing in it is an operator."""
    query = Query({}, set(), set(), [])
    count = 0

    def add(weight: float, *spellings: str, is_word: bool) -> None:
        key = tuple(map(number, dict.fromkeys(spellings)))
        query.weights[key] = max(weight, query.weights.get(key, 0))
        if is_word:
            query.words.add(key)
            if weight == 1:
                query.key_words.add(key)

    for word in dict.fromkeys(_WORD.findall(text)):
        parts = _parts(word)
        if (count := count + len(parts)) > _MAX_TERMS:
            raise ValueError(f"the query has at least {count:,} terms; the most is {_MAX_TERMS:,}")
        for unspaced, group in itertools.groupby(parts, lambda part: bool(_UNSPACED.match(part))):
            run = list(group)
            if unspaced and len(run) > 1:
                for pair in _pairs(run):
                    add(1, pair, is_word=True)
                query.runs.extend([" ".join(run)] * (len(run) > 2))
                continue
            for part in run:
                weight = _FUNCTION_WORD_WEIGHT if part in _FUNCTION_WORDS else 1
                add(weight, _english(part), _french(part), is_word=True)
            for pair in _pairs(run):
                add(_PAIR_WEIGHT, pair, is_word=False)
    return query._replace(key_words=query.key_words or query.words)


def holds_runs(text: str, runs: list[str]) -> bool:
    spelled = " | ".join(" ".join(_parts(word)) for word in _WORD.findall(text)) if runs else ""
    return all(run in spelled for run in runs)


def _digests(word: str, stem: Callable[[str], str]) -> bytes:
    parts = _parts(word)
    return b"".join([digest(stem(part)) for part in parts] + [digest(pair) for pair in _pairs(parts)])


def _pairs(parts: list[str]) -> list[str]:
    return [f"{first} {second}" for first, second in itertools.pairwise(parts)]


def _parts(word: str) -> list[str]:
    if word.isascii() and word.isalnum():
        return [word.lower()]
    decomposed = unicodedata.normalize("NFKD", word).casefold()
    folded = _POSSESSIVE.sub("", unicodedata.normalize("NFC", _IGNORED.sub("", decomposed)))
    parts: list[str] = []
    pieces = iter(_LANGUAGE_NAME.split(folded))
    for plain, name, signs in itertools.zip_longest(pieces, pieces, pieces):
        parts += "".join([_spelling(character) for character in plain]).split()
        if name:
            parts.append(name + signs)
    return parts


def _english(part: str) -> str:
    return _stem("english", part) or part


def _french(part: str) -> str:
    if not (stem := _stem("french", part)):
        return part
    return "fr:" + (stem.removesuffix("e") if len(stem) > 4 else stem)  # What is left of "ée" with no accent.


def _stem(language: str, part: str) -> str | None:
    if not (part.isascii() and part.isalpha() and len(part) <= _LONGEST_WORD):
        return None
    if not hasattr(_stemmers, language):
        setattr(_stemmers, language, Stemmer.Stemmer(language, 0))
    return str(getattr(_stemmers, language).stemWord(part))


@functools.lru_cache(maxsize=1 << 16)
def _spelling(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] in "LNM" and not _UNSPACED.match(character):
        return _PLAIN_LETTERS.get(character, character)
    return f" {character} " if category[0] in "LNM" or category == "So" else " "
