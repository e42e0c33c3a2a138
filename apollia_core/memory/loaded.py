"""What a runtime keeps between contexts. A loaded index holds memory, but no descriptor or thread."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

from apollia_core.machine import memory_limit

if TYPE_CHECKING:
    from apollia_core.memory.replica import Replica

_MOST_KEPT = 256
_MEMORY_SHARE = 1 / 8


class LoadedIndexes:
    """Keeps the most recently used namespaces' indexes loaded while no `Memory` is open on them."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.Lock()
        self._sizes: OrderedDict[Replica, int] = OrderedDict()
        self._total = 0
        self._most_bytes = memory_limit() * _MEMORY_SHARE

    def keep(self, replica: Replica) -> None:
        if self.closed or replica.store.database.path is None:  # No later `Memory` could reach it.
            return
        with self._lock:
            self._total += (size := replica.nbytes) - self._sizes.pop(replica, 0)
            self._sizes[replica] = size
            while len(self._sizes) > 1 and (len(self._sizes) > _MOST_KEPT or self._total > self._most_bytes):
                self._total -= self._sizes.popitem(last=False)[1]

    async def aclose(self) -> None:
        self.closed = True
        with self._lock:
            replicas, self._sizes, self._total = self._sizes, OrderedDict(), 0
        for replica in replicas:
            if replica.nbytes:
                await replica.searches.run(replica.save)
