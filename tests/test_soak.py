import mmap
import threading
from array import array

import pytest

from apollia_core.engine.engine import Engine
from apollia_core.engine.scheduler import Scheduler
from apollia_core.errors import BackendError
from tests import soak

pytestmark = pytest.mark.anyio


async def test_a_short_soak_leaks_no_thread_or_file(tmp_path):
    grown = await soak.soak(0, tmp_path, ["qwen35"])
    assert grown["threads"] <= 0
    assert grown["files"] <= 0


async def test_it_notices_leaks(tmp_path, monkeypatch):
    leaked, done, submit = [], threading.Event(), Engine.submit

    def leaky(engine, job):
        if job.prompt_length > 1000:  # once a round
            threading.Thread(target=done.wait).start()
            leaked.append(((tmp_path / "leak").open("w"), b"x" * (30 << 20)))
        submit(engine, job)

    monkeypatch.setattr(Engine, "submit", leaky)
    monkeypatch.setattr(soak, "USERS", 1)
    try:
        grown = await soak.soak(0, tmp_path, ["llama"])
    finally:
        done.set()
        for file, _ in leaked:
            file.close()
    assert all(grown[name] > allowed for name, allowed in soak.ALLOWED_GROWTH.items())


def test_a_mapped_file_counts_the_same_read_or_not(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(64 << 20))
    before = soak.measure()["MiB"]
    with (
        (tmp_path / "weights").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped,
    ):
        unread = soak.measure()["MiB"]
        assert mapped.find(b"x") == -1
        assert unread - before == pytest.approx(64, abs=8)
        assert soak.measure()["MiB"] == pytest.approx(unread, abs=8)


async def test_it_notices_a_reply_drawn_from_anothers_logits(tmp_path, monkeypatch):
    sample, first_rows = Scheduler._sample, {}

    def from_the_first(scheduler, share, sequence, row):
        if not (share.draft or share.job.constraint):  # A grammar's mask would spoil the row.
            row = first_rows.setdefault(scheduler._stats.forward_passes, row)
        sample(scheduler, share, sequence, row)

    monkeypatch.setattr(Scheduler, "_sample", from_the_first)
    with pytest.raises(AssertionError, match="not its own"):
        await soak.soak(0, tmp_path, ["llama"])


async def test_it_notices_lost_cells(tmp_path, monkeypatch):
    start = Engine.__init__

    def lose_two(engine, context, *settings):
        context.batch.clear()
        context.batch.add(array("i", [0, 0]), position=0, sequence=context.sequences - 1, outputs=1)
        context.decode()
        start(engine, context, *settings)

    monkeypatch.setattr(Engine, "__init__", lose_two)
    monkeypatch.setattr(soak, "USERS", 0)
    with pytest.raises(BackendError, match="llama_decode returned 1"):
        await soak.soak(0, tmp_path, ["llama"])
