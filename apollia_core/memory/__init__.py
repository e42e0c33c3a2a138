"""`Memory`, an agent's store on SQLite, and `VectorIndex`, which also works alone."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from apollia_core.memory.facade import Memory
    from apollia_core.memory.index import VectorIndex

__all__ = ["Memory", "VectorIndex"]

_MODULES = {"Memory": "facade", "VectorIndex": "index"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
