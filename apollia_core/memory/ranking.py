"""A search within one transaction: by keyword, by meaning, or by both."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apollia_core.memory import keywords, postings
from apollia_core.memory.entries import Entry
from apollia_core.memory.filters import Filter, is_among
from apollia_core.memory.index import VectorIndex
from apollia_core.memory.postings import Matches, Rows
from apollia_core.memory.space import Space
from apollia_core.memory.vectors import Floats

Scores = NDArray[np.float64]
Hits = list[tuple[Entry, float]]  # Best first.

_CANDIDATES = 50  # From each half of a hybrid search.
_FEWEST_NEIGHBOURS = 20  # A wider walk misses fewer, and costs little beside the rest of a call.
_KEYWORD_WEIGHT = 0.9
_LEAST_SPREAD = 0.05


class Search(NamedTuple):
    text: str
    limit: int
    where: Filter | None
    any_word: bool


def by_keyword(space: Space, search: Search) -> Hits:
    matches = _keyword_matches(space, search, space.rows(search.where) if search.where else None)
    return _hits(space, *_best(matches.rows, matches.scores, search.limit))


def by_meaning(space: Space, search: Search, index: VectorIndex, vector: Floats) -> Hits:
    allowed = space.rows(search.where) if search.where else None
    rows, cosines = _nearest(index, vector, max(search.limit, _FEWEST_NEIGHBOURS), allowed)
    return _hits(space, rows[: search.limit], cosines[: search.limit])


def by_both(space: Space, search: Search, index: VectorIndex, vector: Floats) -> Hits:
    """Each half proposes candidates, and each candidate gets both scores.

    The keyword score counts as a share of what a full match would get. So it decides where the query's words
    are found, and fades where they are not, as when the query is in another language. Models
    differ in how far apart their cosines lie, so its unit is the distance of the last candidate.
    """
    allowed = space.rows(search.where) if search.where else None
    depth = max(search.limit, _CANDIDATES)
    matches = _keyword_matches(space, search, allowed)
    rows, cosines = _nearest(index, vector, depth, allowed)
    spread = max(1 - cosines[:_CANDIDATES].min(initial=1), _LEAST_SPREAD)
    others = np.setdiff1d(_best(matches.rows, matches.scores, depth)[0], rows, assume_unique=True)
    if len(others):
        others, their_cosines = _nearest(index, vector, len(others), others)
        rows, cosines = np.concatenate([rows, others]), np.concatenate([cosines, their_cosines])
    shares, found = np.zeros(len(rows)), is_among(rows, matches.rows)
    shares[found] = matches.scores[np.searchsorted(matches.rows, rows[found])] / matches.full_score
    bonuses = _KEYWORD_WEIGHT * spread * shares / (1 + shares)  # Past a full match, more says little.
    return _hits(space, *_best(rows, cosines + bonuses, search.limit))


def _keyword_matches(space: Space, search: Search, allowed: Rows | None) -> Matches:
    query = keywords.parse(search.text)
    rows, scores, full_score = postings.match(
        space.connection, space.id, query, entries=space.entries, terms=space.terms, any_word=search.any_word
    )
    kept = ~is_among(rows, space.expired()) if allowed is None else is_among(rows, allowed)
    if query.runs and not search.any_word:
        entries = space.by_row(rows[kept].tolist())
        exact = [row for row, entry in entries.items() if keywords.holds_runs(entry.text, query.runs)]
        kept = np.isin(rows, exact)
    return Matches(rows[kept], scores[kept], full_score)


def _nearest(index: VectorIndex, vector: Floats, limit: int, allowed: Rows | None) -> tuple[Rows, Scores]:
    rows, distances = index.search(vector, limit, allow=allowed)
    return rows.astype(np.int64), 1 - distances.astype(np.float64)


def _best(rows: Rows, scores: Scores, limit: int) -> tuple[Rows, Scores]:
    """Of equal scores, the newest first."""
    if len(rows) > limit:
        high = scores >= np.partition(scores, -limit)[-limit]
        rows, scores = rows[high], scores[high]
    order = np.lexsort((rows, scores))[::-1][:limit]
    return rows[order], scores[order]


def _hits(space: Space, rows: Rows, scores: Scores) -> Hits:
    entries = space.by_row(listed := rows.tolist())
    return [
        (entries[row], score) for row, score in zip(listed, scores.tolist(), strict=True) if row in entries
    ]
