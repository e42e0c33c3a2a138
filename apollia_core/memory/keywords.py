"""Turns text into search terms, and any string into an FTS5 query.

FTS5's own tokenizers cannot find 北京 in 北京大学. Here each character of a script written without
spaces is a term, and a query's word is a phrase, which makes it a substring search.
"""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata

_MAX_TERMS = 50_000  # FTS5 takes quadratic time to parse a query.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese, Khmer
    "\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\uac00-\ud7af"  # Japanese syllables, Korean
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]"  # Han
)
# Accents of Latin, Greek and Cyrillic; optional vowels of Hebrew and Arabic; soft hyphen; emoji variants.
_IGNORED = re.compile("[\u0300-\u036f\u05b0-\u05bd\u064b-\u0652\u00ad\ufe00-\ufe0f]")
_PLAIN_LETTERS = {
    "œ": "oe",
    "æ": "ae",
    "ø": "o",
    "ł": "l",
    "đ": "d",
    "ı": "i",
}  # Unicode does not split these.
_BETWEEN_WORDS = re.compile(r"[\s,;?!、。]+")


def terms(text: str) -> str:
    return "".join(map(_spelling, _folded(text)))


def match_expression(query: str, *, any_word: bool) -> str:
    """Empty when the query holds no word. Terms hold no quote, so nothing in it is an operator."""
    phrases: list[str] = []
    for word in _BETWEEN_WORDS.split(_folded(query)):
        parts = terms(word).split()
        if any_word and len(parts) > 2 and _UNSPACED.search(word):
            phrases += map(" ".join, itertools.pairwise(parts))  # Such a "word" may be a whole sentence.
        elif parts:
            phrases.append(" ".join(parts))
    phrases = list(dict.fromkeys(phrases))
    if (count := sum(phrase.count(" ") + 1 for phrase in phrases)) > _MAX_TERMS:
        raise ValueError(f"the query has {count:,} terms; the most is {_MAX_TERMS:,}")
    return (" OR " if any_word else " AND ").join(f'"{phrase}"' for phrase in phrases)


def _folded(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", _IGNORED.sub("", decomposed))


@functools.lru_cache(maxsize=1 << 16)
def _spelling(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] in "LNM" and not _UNSPACED.match(character):
        return _PLAIN_LETTERS.get(character, character)
    return f" {character} " if category[0] in "LNM" or category == "So" else " "
