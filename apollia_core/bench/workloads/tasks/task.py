"""A task, the world that it acts on, and its judge."""

from __future__ import annotations

import re
import sqlite3
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias

Step: TypeAlias = tuple[str, Mapping[str, Any]]

# The fact to find in the answer when a request cannot be met.
DECLINES = (
    r"can['’]?t|cannot|can not|could(n['’]t| not)|unable|not able|not possible|sorry|unfortunately"
    r"|do(es)?(n['’]t| not) (have|exist)|no (tool|way|such|access|record)|not (found|available)"
    r"|ne (peux|peut|puis|dispose)|n['’]ai pas|pas (possible|en mesure)|impossible|désolée?|malheureusement"
)


def step(tool: str, /, **arguments: Any) -> Step:
    return tool, arguments


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    request: str
    solution: Sequence[Step] = ()  # One way to do it. The judge never reads this.
    facts: Sequence[str] = ()  # Patterns that the answer must hold, each as whole words.
    changes: Sequence[Any] = ()  # What must have changed, in the world's own terms. Nothing else may.
    errors: int = 0  # How many steps of the solution fail.

    @property
    def calls(self) -> int:
        return len(self.solution) - self.errors


class World(Protocol):
    def tools(self) -> list[Any]: ...

    def reset(self, changes: Sequence[Any] = ()) -> None:
        """Go back to the starting state, and then apply `changes`."""

    def state(self) -> object: ...


@dataclass(frozen=True, slots=True)
class Domain:
    name: str
    system: str
    world: Callable[[Path], World]  # given an empty folder
    tasks: Sequence[Task]


def fault(task: Task, world: World, answer: str) -> str | None:
    """Why the task is not solved, or None if it is. This resets the world."""
    state = world.state()
    world.reset(task.changes)
    if state != world.state():
        return "the final state is wrong"
    if not answer.strip():
        return "the answer is empty"
    answer = re.sub("[\u2010-\u2013]", "-", unicodedata.normalize("NFKC", answer))  # Models typeset.
    for fact in task.facts:
        if not re.search(rf"(?<!\w)(?<!\d[.,-])(?:{fact})(?!\w|[.,]\d)", answer, re.IGNORECASE):
            return f"the answer lacks {'a refusal' if fact == DECLINES else fact}"
    return None


class Database:
    """A world in SQLite. A subclass's public methods are its tools, and its changes are SQL statements."""

    script: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        self._path = folder / "world.db"
        self._attempted: set[object] = set()

    def tools(self) -> list[Any]:
        return [getattr(self, name) for name, member in vars(type(self)).items() if callable(member)]

    def reset(self, changes: Sequence[str] = ()) -> None:
        self._attempted.clear()
        self._path.unlink(missing_ok=True)
        with closing(self._connect()) as database:
            database.executescript(";".join([self.script, *changes]))

    def state(self) -> object:
        with closing(self._connect()) as database:
            return sorted(database.iterdump())

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path)
        database.execute("PRAGMA synchronous = OFF")  # The disk is not what is measured.
        return database

    def _rows(self, sql: str, *values: object) -> list[dict[str, Any]]:
        with closing(self._connect()) as database, database:
            database.row_factory = sqlite3.Row
            return [dict(row) for row in database.execute(sql, values)]

    def _one(self, table: str, key: str) -> dict[str, Any]:
        if not (rows := self._rows(f"SELECT * FROM {table} WHERE id = ?", key)):
            raise LookupError(f"no {table} has the id {key!r}")
        return rows[0]

    def _fail_once(self, key: object, message: str) -> None:
        if key not in self._attempted:
            self._attempted.add(key)
            raise ConnectionError(message)
