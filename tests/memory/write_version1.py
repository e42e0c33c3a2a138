"""Wrote version1.tar.xz, with commit 53a931b as `apollia_core`: python write_version1.py FOLDER."""

import asyncio
import json
import sys
from pathlib import Path

from words import WordEmbedder

from apollia_core.memory import Memory


async def write(folder):
    exports, embedder = {}, WordEmbedder(dimensions=16)
    async with (
        Memory(folder / "agent.db", embedder=embedder) as memory,
        Memory(folder / "agent.db", namespace="autre", embedder=embedder) as other,
    ):
        await memory.remember("city", "Lyon", source="form", confidence=0.8)
        await other.record("Un café à 北京", importance=0.9, task_id="t", metadata={"n": [1]}, expires_in=4e9)
        await memory.record("expired", expires_in=0.5)
        events = [{"id": f"e{n}", "content": f"notes n{n}", "metadata": {"n": n}} for n in range(1010)]
        await memory.import_data({"format_version": 1, "episodic": events})
        await memory.search("notes", mode="semantic")
        await memory.forget("e7")
        await memory.record("not embedded yet")
        await memory.forget(await memory.record("forgottenword"))
        await asyncio.sleep(0.5)
        for each in (memory, other):
            exports[each.namespace] = await each.export()
    (folder / "exports.json").write_text(json.dumps(exports))


if __name__ == "__main__":
    asyncio.run(write(Path(sys.argv[1])))
