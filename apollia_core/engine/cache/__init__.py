"""What the KV cache holds, and which of it a new request can reuse."""

from __future__ import annotations

from os import PathLike
from pathlib import Path

from apollia_core.engine.cache.checkpoints import Checkpoints
from apollia_core.engine.cache.disk import DiskCache
from apollia_core.engine.cache.interface import KvCache
from apollia_core.engine.cache.prefix_tree import PrefixTree
from apollia_core.libllama.context import Context


def open_cache(context: Context, sharing: bool, folder: str | PathLike[str] | None = None) -> KvCache:
    disk = DiskCache(Path(folder).expanduser(), context) if folder and sharing else None
    return (PrefixTree if context.can_rewind else Checkpoints)(context, sharing=sharing, disk=disk)
