"""One namespace's entries. Each method is one transaction, and blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from apollia_core.memory.database import Database
from apollia_core.memory.entries import Entry
from apollia_core.memory.filters import Filter
from apollia_core.memory.space import Space, remove_expired


class Store:
    def __init__(self, database: Database, namespace: str) -> None:
        self.database = database
        self.namespace = namespace

    @contextmanager
    def reading(self) -> Iterator[Space]:
        with self.database.reading() as connection:
            yield Space(connection, self.namespace)

    @contextmanager
    def writing(self) -> Iterator[Space]:
        with self.database.writing() as connection:
            space = Space(connection, self.namespace)
            remove_expired(connection)  # After the space has read the clock, so that it hides nothing stored.
            yield space

    def add(self, entries: Iterable[Entry], *, replace: bool = False) -> int:
        """Insert those that are not known or expired, and count them. `replace` removes the rest first."""
        new: dict[tuple[str, str], Entry] = {}
        for entry in entries:
            new.setdefault((entry.kind, entry.name), entry)
        with self.writing() as space:
            if replace:
                space.remove(space.rows().tolist())
            for known in space.by_name(name for _, name in new).values():
                new.pop((known.kind, known.name), None)
            live = [
                entry for entry in new.values() if entry.expires_at is None or entry.expires_at > space.now
            ]
            space.insert(live)
            return len(live)

    def record(self, events: Iterable[Entry]) -> None:
        """Store events, in place of any with the same ids."""
        new = {event.name: event for event in events}
        with self.writing() as space:
            _replace(space, new, [])

    def replace_document(self, passages: Sequence[Entry], of_source: Filter | None, prefix: str) -> None:
        """The earlier passages are those that pass `of_source` and have ids that start with `prefix`."""
        with self.writing() as space:
            alike = space.by_row(space.rows(of_source).tolist())
            earlier = [row for row, entry in alike.items() if entry.name.startswith(prefix)]
            _replace(space, {passage.name: passage for passage in passages}, earlier)

    def remember(self, fact: Entry) -> bool:
        """Store a fact, unless its key holds one of higher confidence."""
        with self.writing() as space:
            earlier = {row: old for row, old in space.by_name([fact.name]).items() if old.kind == fact.kind}
            if any(old.weight > fact.weight for old in earlier.values()):
                return False
            space.remove(list(earlier))
            space.insert([fact])
            return True

    def fact(self, key: str) -> Entry | None:
        with self.reading() as space:
            return next((entry for entry in space.by_name([key]).values() if entry.kind == "semantic"), None)

    def newest_facts(self, limit: int) -> list[Entry]:
        with self.reading() as space:
            return space.newest_facts(limit)

    def get(self, names: list[str] | None, where: Filter | None, offset: int, limit: int) -> list[Entry]:
        with self.reading() as space:
            rows = chosen(space, names, where)[offset:][:limit]
            entries = space.by_row(rows)
            return [entries[row] for row in rows]

    def count(self, where: Filter | None) -> int:
        with self.reading() as space:
            return len(space.rows(where)) if where else space.entries - len(space.expired())

    def everything(self) -> list[Entry]:
        with self.reading() as space:
            return [entry for _, entry in space.after(0)]


def chosen(space: Space, names: list[str] | None, where: Filter | None) -> list[int]:
    """The rows that have one of the names and pass the filter: in the names' order, or else oldest first."""
    if names is None:
        return list(space.rows(where).tolist())
    named = space.by_name(names)
    rows = named.keys() & space.rows(where).tolist() if where else named.keys()
    places = {name: place for place, name in enumerate(names)}
    return sorted(rows, key=lambda row: (places[named[row].name], row))


def _replace(space: Space, events: dict[str, Entry], also: list[int]) -> None:
    same_ids = [row for row, old in space.by_name(events).items() if old.kind == "episodic"]
    space.remove(list({*same_ids, *also}))
    space.insert(list(events.values()))
