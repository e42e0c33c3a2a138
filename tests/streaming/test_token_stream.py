import threading

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from apollia_core import TokenStream

both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


async def read(stream):
    return [text async for text in stream]


def expected_text(data, stops):
    patterns = [stop.encode() for stop in stops]
    found = [(data.find(p) + len(p), data.find(p)) for p in patterns if p in data]
    return data[: min(found)[1] if found else None].decode(errors="replace")


FRAGMENTS = [b"a", b"b", b"ab", "é".encode(), "語".encode(), "🌱".encode(), b"\xf0\x9f", b"\xff", b"\x00"]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=20).map(b"".join),
    st.lists(st.text("abé語", min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(0, 60)),
)
def test_chunking_never_changes_the_text(data, stops, cuts):
    async def run():
        stream, texts = TokenStream(stop=stops), []

        async def consume():
            texts.extend(await read(stream))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(consume)
            edges = [0, *sorted(cuts), len(data) + 60]
            for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                stream.write(data[start:end])
                for _ in range(4):  # Lets the reader take what is ready.
                    await anyio.lowlevel.checkpoint()
            stream.close()
        return texts

    texts = anyio.run(run)
    assert "".join(texts) == expected_text(data, stops)
    assert all(texts)


@pytest.mark.anyio
async def test_a_stop_string_ends_the_stream_without_close():
    stream = TokenStream(stop=["END"])
    assert stream.write(b"one EN")
    assert await anext(stream) == "one "
    assert not stream.write(b"D two")
    assert await read(stream) == []
    assert stream.stopped_by == "END"


@both_loops
@pytest.mark.anyio
async def test_a_writer_waits_for_a_slow_reader_and_loses_nothing():
    stream = TokenStream(capacity=16)

    def produce():
        for number in range(2000):
            stream.write(f"{number}é ".encode())
        stream.close()

    thread = threading.Thread(target=produce)
    thread.start()
    await anyio.sleep(0.05)
    assert thread.is_alive()
    texts = await read(stream)
    thread.join()
    assert "".join(texts) == "".join(f"{number}é " for number in range(2000))
    assert max(map(len, texts)) < 16 + 8


def test_closing_releases_a_waiting_writer():
    stream, results = TokenStream(capacity=4), []
    stream.write(b"full")
    thread = threading.Thread(target=lambda: results.append(stream.write(b"more")))
    thread.start()
    stream.close()
    thread.join(5)
    assert results == [False]


@both_loops
@pytest.mark.anyio
async def test_a_cancelled_read_loses_nothing_and_an_error_comes_after_the_text():
    stream = TokenStream()
    with anyio.move_on_after(0.01):
        await anext(stream)
    stream.write(b"kept")
    stream.close(KeyError("late"))
    assert await anext(stream) == "kept"
    with pytest.raises(KeyError):
        await anext(stream)


@pytest.mark.parametrize("stop", [[""], [b"x"], [None]])
def test_bad_stop_strings_are_refused(stop):
    with pytest.raises(ValueError, match="non-empty strings"):
        TokenStream(stop=stop)
