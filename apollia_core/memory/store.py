"""One namespace's entries. Every method blocks."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Iterable

from apollia_core.memory import keywords
from apollia_core.memory.database import Database
from apollia_core.memory.entries import Entry

_COLUMNS = ", ".join(Entry._fields)
_LIVE = "namespace = ? AND (expires_at IS NULL OR expires_at > ?)"
_VALUES = ", ".join("?" * len(Entry._fields))
_INSERT = f"INSERT INTO entries (namespace, {_COLUMNS}) VALUES (?, {_VALUES}) ON CONFLICT DO NOTHING"

Scored = dict[int, tuple[Entry, float]]  # By row id, best first.


class Store:
    def __init__(self, database: Database, namespace: str) -> None:
        self.database = database
        self.namespace = namespace

    def add(self, entries: Iterable[Entry], *, replace: bool = False) -> int:
        """Insert, in one transaction, those that are not known or expired, and count them."""
        with self.database.writing() as connection:
            now = _purge(connection)
            if replace:
                connection.execute("DELETE FROM entries WHERE namespace = ?", (self.namespace,))
            live = (entry for entry in entries if entry.expires_at is None or entry.expires_at > now)
            return sum(self._insert(connection, entry) for entry in live)

    def overwrite(self, fact: Entry) -> None:
        """Store a fact, unless its key holds one of higher confidence."""
        with self.database.writing() as connection:
            _purge(connection)
            connection.execute(
                "DELETE FROM entries WHERE namespace = ? AND kind = 'semantic' AND name = ? AND weight <= ?",
                (self.namespace, fact.name, fact.weight),
            )
            self._insert(connection, fact)

    def delete(self, name: str) -> None:
        with self.database.writing() as connection:
            _purge(connection)
            connection.execute(
                "DELETE FROM entries WHERE namespace = ? AND kind IN ('episodic', 'semantic') AND name = ?",
                (self.namespace, name),
            )

    def fact(self, key: str) -> Entry | None:
        return next(iter(self._select("AND kind = 'semantic' AND name = ?", key).values()), None)

    def newest_facts(self, limit: int) -> list[Entry]:
        clause = "AND kind = 'semantic' ORDER BY written_at DESC, id DESC LIMIT ?"
        return list(self._select(clause, limit).values())

    def after(self, row: int, limit: int = -1) -> dict[int, Entry]:
        return self._select("AND id > ? ORDER BY id LIMIT ?", row, limit)

    def live_rows(self) -> list[int]:
        with self.database.reading() as connection:
            query = f"SELECT json_group_array(id) FROM entries WHERE {_LIVE}"
            (rows,) = connection.execute(query, (self.namespace, time.time())).fetchone()
        return list(json.loads(rows))

    def by_row(self, rows: list[int]) -> dict[int, Entry]:
        """Those of these rows that are still stored and have not expired."""
        return self._select("AND id IN (SELECT value FROM json_each(?))", json.dumps(rows))

    def search(self, query: str, limit: int, *, any_word: bool) -> Scored:
        if not (expression := keywords.match_expression(query, any_word=any_word)):
            return {}
        with self.database.reading() as connection:
            rows = connection.execute(
                f"SELECT id, -bm25(keywords) AS score, {_COLUMNS} "
                "FROM keywords CROSS JOIN entries ON id = keywords.rowid "
                f"WHERE keywords MATCH ? AND {_LIVE} ORDER BY score DESC, id DESC LIMIT ?",
                (expression, self.namespace, time.time(), limit),
            )
            return {row: (Entry(*columns), score) for row, score, *columns in rows}

    def _select(self, clause: str, *values: object) -> dict[int, Entry]:
        with self.database.reading() as connection:
            query = f"SELECT id, {_COLUMNS} FROM entries WHERE {_LIVE} {clause}"
            rows = connection.execute(query, (self.namespace, time.time(), *values))
            return {row: Entry(*columns) for row, *columns in rows}

    def _insert(self, connection: sqlite3.Connection, entry: Entry) -> bool:
        cursor = connection.execute(_INSERT, (self.namespace, *entry))
        if cursor.rowcount:
            values = cursor.lastrowid, keywords.terms(entry.text)
            connection.execute("INSERT INTO keywords (rowid, terms) VALUES (?, ?)", values)
        return cursor.rowcount > 0


def _purge(connection: sqlite3.Connection) -> float:
    now = time.time()
    connection.execute("DELETE FROM entries WHERE expires_at <= ?", (now,))
    return now
