"""One namespace, as one transaction sees it. Only this module adds and removes entries."""

from __future__ import annotations

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from apollia_core.lanes import stop_if_cancelled
from apollia_core.memory import filters, keywords, postings
from apollia_core.memory.entries import Entry
from apollia_core.memory.hashes import number
from apollia_core.memory.postings import Rows

BODIES = "(id INTEGER PRIMARY KEY, name TEXT, origin TEXT, metadata TEXT, content TEXT, terms BLOB)"

_CHANGES_KEPT = 1000
_ROWS_PER_STEP = 20_000
_BLANK_BYTES_KEPT = 2**18
_BODY_COLUMNS = ("name", "origin", "metadata", "content", "terms")
_BODY_SIZE = " + ".join(f"coalesce(length(CAST({column} AS BLOB)), 0)" for column in _BODY_COLUMNS)
_BLANKS = ", ".join(f"{column} = zeroblob(length(CAST({column} AS BLOB)))" for column in _BODY_COLUMNS)
_LISTED = "IN (SELECT value FROM json_each(?))"
_LIVE = "space = ? AND (expires_at IS NULL OR expires_at > ?)"


class Space:
    def __init__(self, connection: sqlite3.Connection, namespace: str) -> None:
        self.connection = connection
        self.namespace = namespace
        self.now = time.time()
        query = "SELECT id, entries, terms FROM spaces WHERE namespace = ?"
        # The totals are as they were when this was made. The id is 0 until the first write.
        row: tuple[int, int, int] = connection.execute(query, (namespace,)).fetchone() or (0, 0, 0)
        self.id, self.entries, self.terms = row

    def by_row(self, rows: Sequence[int]) -> dict[int, Entry]:
        return dict(self._select(f"NOT INDEXED {{}} AND id {_LISTED}", json.dumps(rows)))

    def by_name(self, names: Iterable[str]) -> dict[int, Entry]:
        """The events with these ids, and the facts with these keys."""
        wanted = set(names)
        hashes = json.dumps([number(name) for name in wanted])
        found = self._select(f"INDEXED BY items_by_name {{}} AND name_hash {_LISTED}", hashes)
        return {row: entry for row, entry in found if entry.name in wanted}

    def after(self, row: int) -> Iterator[tuple[int, Entry]]:
        return self._select("{} AND id > ? ORDER BY id", row)

    def count_after(self, row: int, most: int = -1) -> int:
        query = f"SELECT count(*) FROM (SELECT 1 FROM items WHERE {_LIVE} AND id > ? LIMIT ?)"
        return int(self.connection.execute(query, (self.id, self.now, row, most)).fetchone()[0])

    def newest_facts(self, limit: int) -> list[Entry]:
        clause = "{} AND kind = 'semantic' ORDER BY written_at DESC, id DESC LIMIT ?"
        return [entry for _, entry in self._select(clause, limit)]

    def rows(self, where: filters.Filter | None = None) -> Rows:
        """Those that pass and have not expired, in order."""
        if where is None:
            return np.sort(filters.select(self.connection, f"FROM items WHERE {_LIVE}", self.id, self.now))
        rows = filters.passing(self.connection, self.id, where)
        return rows[~filters.is_among(rows, self.expired())]

    def expired(self) -> Rows:
        """The rows that the next write will remove, in order."""
        clause = "FROM items INDEXED BY items_by_expiry WHERE expires_at <= ? AND space = ?"
        return np.sort(filters.select(self.connection, clause, self.now, self.id))

    def insert(self, entries: Sequence[Entry]) -> None:
        """Their names are not taken."""
        query = "SELECT seq FROM sqlite_sequence WHERE name = 'items'"
        (last,) = self.connection.execute(query).fetchone() or (0,)
        rows = [(row, self.namespace, entry) for row, entry in enumerate(entries, last + 1)]
        for start in range(0, len(rows), _ROWS_PER_STEP):
            stop_if_cancelled()
            self.insert_rows(self.connection, rows[start : start + _ROWS_PER_STEP])

    @staticmethod
    def insert_rows(connection: sqlite3.Connection, rows: Sequence[tuple[int, str, Entry]]) -> None:
        """Entries of any namespaces, in order of row, and later than all that are stored."""
        digests = keywords.terms(entry.text for *_, entry in rows)
        terms = {row: found for (row, *_), found in zip(rows, digests, strict=True)}
        connection.executemany(
            "INSERT INTO bodies VALUES (?, ?, ?, ?, ?, ?)",
            ((row, new.name, new.origin, new.metadata, new.content, terms[row]) for row, _, new in rows),
        )
        connection.execute(
            f"UPDATE body_sizes SET live = live + (SELECT sum({_BODY_SIZE}) FROM bodies WHERE id >= ?)",
            (rows[0][0],),
        )
        by_namespace: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        for row, namespace, entry in rows:
            by_namespace[namespace][row] = entry
        for namespace, entries in by_namespace.items():
            connection.execute("INSERT OR IGNORE INTO spaces (namespace) VALUES (?)", (namespace,))
            Space(connection, namespace)._index(entries, [terms[row] for row in entries])

    def remove(self, rows: Sequence[int]) -> None:
        """Remove these rows of this namespace, and overwrite their text.

        Even with `secure_delete`, SQLite leaves copies of the rows that it moves between pages, and deleting
        moves the neighbours. So `bodies` is only appended to, and a body is overwritten at its own size.
        """
        rows = sorted(rows)
        for start in range(0, len(rows), _ROWS_PER_STEP):
            self._remove(json.dumps(rows[start : start + _ROWS_PER_STEP]))
        if not rows:
            return
        live, blank = self.connection.execute("SELECT live, blank FROM body_sizes").fetchone()
        if blank > max(live, _BLANK_BYTES_KEPT):
            for statement in (
                f"CREATE TABLE compacted {BODIES}",
                "INSERT INTO compacted SELECT * FROM bodies WHERE typeof(name) = 'text' ORDER BY id",
                "DROP TABLE bodies",
                "ALTER TABLE compacted RENAME TO bodies",
                "UPDATE body_sizes SET blank = 0",
            ):
                self.connection.execute(statement)

    def announce(self, removed: str = "[]") -> None:
        """Tell the indexes of every process that vectors were added, or that these rows' were removed."""
        query = "SELECT coalesce(max(number), 0) + 1 FROM changes WHERE space = ?"
        (latest,) = self.connection.execute(query, (self.id,)).fetchone()
        self.connection.execute("INSERT INTO changes VALUES (?, ?, random(), ?)", (self.id, latest, removed))
        self.connection.execute(
            "DELETE FROM changes WHERE space = ? AND number <= ?", (self.id, latest - _CHANGES_KEPT)
        )

    def _index(self, entries: dict[int, Entry], terms: list[bytes]) -> None:
        self.connection.executemany(
            "INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (
                    row,
                    self.id,
                    entry.kind,
                    number(entry.name),
                    entry.weight,
                    entry.written_at,
                    entry.expires_at,
                )
                for row, entry in entries.items()
            ),
        )
        postings.add(self.connection, self.id, list(entries), terms)
        self._each_field(
            "INSERT INTO fields VALUES (?, ?, ?, ?)",
            ((row, entry.metadata) for row, entry in entries.items()),
        )
        self._count(terms, 1)

    def _remove(self, listed: str) -> None:
        execute = self.connection.execute
        query = f"SELECT id, terms, metadata, {_BODY_SIZE} FROM bodies WHERE id {_LISTED} ORDER BY id"
        rows, terms, metadata, sizes = zip(*execute(query, (listed,)), strict=True)
        postings.remove(self.connection, self.id, rows, terms)
        self._each_field(
            "DELETE FROM fields WHERE space = ? AND field = ? AND value = ? AND id = ?",
            zip(rows, metadata, strict=True),
        )
        self._count(terms, -1)
        execute(f"DELETE FROM items WHERE id {_LISTED}", (listed,))
        execute(f"UPDATE bodies SET {_BLANKS} WHERE id {_LISTED}", (listed,))
        execute("UPDATE body_sizes SET live = live - ?1, blank = blank + ?1", (sum(sizes),))
        if execute(f"DELETE FROM vectors WHERE id {_LISTED}", (listed,)).rowcount:
            execute("UPDATE snapshots SET stale = 1 WHERE namespace = ?", (self.namespace,))
            self.announce(listed)

    def _each_field(self, statement: str, metadata: Iterable[tuple[int, str | None]]) -> None:
        values = ((self.id, *field, row) for row, each in metadata for field in filters.fields(each))
        self.connection.executemany(statement, values)

    def _count(self, terms: Sequence[bytes], sign: int) -> None:
        self.connection.execute(
            "UPDATE spaces SET entries = entries + ?, terms = terms + ? WHERE id = ?",
            (sign * len(terms), sign * sum(map(postings.length, terms)), self.id),
        )

    def _select(self, clause: str, *values: object) -> Iterator[tuple[int, Entry]]:
        """`clause` follows the name of `items`, with {} where the conditions start."""
        rest = clause.format(f"CROSS JOIN bodies USING (id) WHERE {_LIVE}")
        query = f"SELECT id, {', '.join(Entry._fields)} FROM items {rest}"
        cursor = self.connection.execute(query, (self.id, self.now, *values))
        try:
            yield from ((row, Entry(*columns)) for row, *columns in cursor)
        finally:
            cursor.close()


def remove_expired(connection: sqlite3.Connection) -> None:
    """From every namespace, since one that is no longer used would keep them for good."""
    query = (
        "SELECT namespace, json_group_array(items.id) FROM items INDEXED BY items_by_expiry "
        "CROSS JOIN spaces ON spaces.id = space WHERE expires_at <= ? GROUP BY space"
    )
    for namespace, rows in connection.execute(query, (time.time(),)).fetchall():
        Space(connection, namespace).remove(json.loads(rows))
