"""Each namespace's inverted index, and BM25 over it.

FTS5 does not serve here: its statistics span all namespaces, it scores a common word's matches one row at a
time, and before SQLite 3.42 it keeps the words of what was deleted.

A posting is 64 bits: the entry's row (40), the term's count in it (8) and the entry's length (16). A term's
postings are kept in order of row, in blocks that fit a B-tree cell.
"""

from __future__ import annotations

import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apollia_core.memory.keywords import Query

Rows = NDArray[np.int64]

_WORD = np.dtype("<i8")
_BLOCK_BYTES = 960
_LONGEST, _MOST_REPEATS = 0xFFFF, 0xFF
_SATURATION, _LENGTH_SHARE = 1.2, 0.75  # BM25's k1 and b.
_ALL_WORDS_FACTOR = 1.5

_APPEND = f"""
    INSERT INTO postings VALUES (?1, ?2, coalesce((
        SELECT iif(length(list) + length(?4) <= {_BLOCK_BYTES}, first, NULL)
        FROM postings WHERE space = ?1 AND term = ?2 ORDER BY first DESC LIMIT 1
    ), ?3), ?4)
    ON CONFLICT (space, term, first) DO UPDATE SET list = CAST(list || excluded.list AS BLOB)"""
_BLOCKS_BETWEEN = """
    SELECT first, list FROM postings WHERE space = ?1 AND term = ?2 AND first <= ?4
    AND first >= (SELECT max(first) FROM postings WHERE space = ?1 AND term = ?2 AND first <= ?3)"""
_BLOCK = "space = ? AND term = ? AND first = ?"


class Matches(NamedTuple):
    rows: Rows  # In order.
    scores: NDArray[np.float64]
    full_score: float  # About what an entry of usual length that holds each word once would get.


def length(terms: bytes) -> int:
    return min(len(terms) // _WORD.itemsize, _LONGEST)


def add(connection: sqlite3.Connection, space: int, rows: Sequence[int], terms: Sequence[bytes]) -> None:
    """The rows are in order, and later than any that is indexed."""
    connection.executemany(
        _APPEND,
        (
            (space, term, int.from_bytes(data[at : at + 8], "little") >> 24, data[at : at + _BLOCK_BYTES])
            for term, data in _inverted(rows, terms)
            for at in range(0, len(data), _BLOCK_BYTES)
        ),
    )


def remove(connection: sqlite3.Connection, space: int, rows: Sequence[int], terms: Sequence[bytes]) -> None:
    """Undo `add` for some of its rows."""
    for term, data in _inverted(rows, terms):
        leaving = np.frombuffer(data, _WORD).tolist()
        gone, span = set(leaving), (leaving[0] >> 24, leaving[-1] >> 24)
        for first, block in connection.execute(_BLOCKS_BETWEEN, (space, term, *span)).fetchall():
            staying = [posting for posting in np.frombuffer(block, _WORD).tolist() if posting not in gone]
            if not staying:
                connection.execute(f"DELETE FROM postings WHERE {_BLOCK}", (space, term, first))
            elif len(shorter := np.array(staying, _WORD).tobytes()) < len(block):
                connection.execute(
                    f"UPDATE postings SET list = ? WHERE {_BLOCK}", (shorter, space, term, first)
                )


def match(
    connection: sqlite3.Connection, space: int, query: Query, *, entries: int, terms: int, any_word: bool
) -> Matches:
    """Score every entry that matches. `entries` and `terms` are the namespace's totals."""
    select = "SELECT list FROM postings WHERE space = ? AND term = ?"
    lists = [
        b"".join([block for term in word for (block,) in connection.execute(select, (space, term))])
        for word in query.weights
    ]
    counts = np.array([len(data) // _WORD.itemsize for data in lists], np.int64)
    weights = np.log1p((entries - counts + 0.5) / (counts + 0.5)) * list(query.weights.values())
    if not counts.any():
        return Matches(np.empty(0, np.int64), np.empty(0), 1)

    postings = [np.frombuffer(data, _WORD) for data in lists]
    rows, places = _places(postings)
    scores, held = np.zeros(len(rows)), np.zeros(len(rows), np.int32)
    wanted = query.key_words if any_word else query.words
    per_term = _SATURATION * _LENGTH_SHARE * entries / terms
    for word, weight, found, place in zip(query.weights, weights, postings, places, strict=True):
        if len(found):
            repeats = found.view(np.uint8)[2::8].astype(np.float32)
            damping = found.view("<u2")[::4] * np.float32(per_term) + _SATURATION * (1 - _LENGTH_SHARE)
            np.add.at(scores, place, weight * (_SATURATION + 1) * (repeats / (repeats + damping)))
            if word in wanted:
                held[place] += 1
    complete = held == len(wanted)
    scores[complete] *= _ALL_WORDS_FACTOR
    kept = np.flatnonzero(held if any_word else complete)  # A function word alone makes no match.
    return Matches(rows[kept], scores[kept], _ALL_WORDS_FACTOR * float(weights.sum()))


def _places(postings: list[Rows]) -> tuple[Rows, list[Rows]]:
    """Rows in order that include every posting's, and each posting's place among them."""
    rows = [found >> 24 for found in postings]
    low = min(int(each.min()) for each in rows if len(each))
    high = max(int(each.max()) for each in rows if len(each))
    if high - low < 8 * sum(map(len, rows)):  # Dense enough to spare the sort.
        return np.arange(low, high + 1), [each - low for each in rows]
    distinct, places = np.unique(np.concatenate(rows), return_inverse=True)
    return distinct, np.split(places, np.cumsum([len(each) for each in rows[:-1]], dtype=np.int64))


def _inverted(rows: Sequence[int], terms: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each term with its postings."""
    if not len(every := np.frombuffer(b"".join(terms), _WORD)):
        return
    sizes = np.array([len(each) // _WORD.itemsize for each in terms])
    owners = np.repeat(np.array(rows, np.int64) << 24 | np.minimum(sizes, _LONGEST), sizes)
    order = np.argsort(every, kind="stable")
    every, owners = every[order], owners[order]
    starts = np.flatnonzero(np.concatenate([[True], (every[1:] != every[:-1]) | (owners[1:] != owners[:-1])]))
    repeats = np.minimum(np.diff(starts, append=len(every)), _MOST_REPEATS)
    data = (owners[starts] | repeats << 16).astype(_WORD).tobytes()
    distinct, firsts = np.unique(every[starts], return_index=True)
    spans = itertools.pairwise([*(firsts * _WORD.itemsize).tolist(), len(data)])
    for term, (start, end) in zip(distinct.tolist(), spans, strict=True):
        yield term, data[start:end]
