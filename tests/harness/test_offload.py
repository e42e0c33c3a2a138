import re
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apollia_core import react
from apollia_core.harness import ToolError, read_output
from apollia_core.harness.tools.offload import SMALLEST_LIMIT, Offload
from apollia_core.testing import ScriptedBackend
from tests.harness.script import call, results


def path_in(excerpt):
    return re.search(r"are in (\S+);", excerpt)[1]


@pytest.fixture
def offload():
    store = Offload()
    yield store
    store.close()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("separator", ["\n", " "])
async def test_fifty_megabytes_cost_a_few_hundred_tokens(scripted, chat_model, separator, anyio_backend):
    from apollia_core.libllama.model import Model
    from apollia_core.libllama.vocabulary import Vocabulary

    def dump():
        return separator.join(f"record {n:07}: {'all is well, ' * 6}status ok" for n in range(1, 500_001))

    def replies():
        yield call("dump")
        path = path_in(results(backend)[0]["content"])
        yield [
            call("read_output", path=path, search="RECORD 0250000"),
            call("read_output", path=path, **middle),
        ]
        yield "done"

    middle = {"line": 250_000} if separator == "\n" else {"offset": 104 * 249_999}
    ctx, backend = scripted(replies(), tools=[dump])
    await react(ctx, "s", "u")
    excerpt, found, read = (result["content"] for result in results(backend))
    file = Path(path_in(excerpt))
    assert file.stat().st_size > 50_000_000
    assert len(Vocabulary(Model(chat_model)).tokenize(excerpt)) < 400
    assert excerpt.startswith("record 0000001") and excerpt.splitlines()[-2].endswith("status ok")
    assert separator == " " or 10 <= len(excerpt.splitlines()) <= 20
    assert "record 0250000: all is well" in found and len(found) < 300
    assert read.partition(": ")[2].startswith("record 0250000: all is well")
    assert [len(request.tools) for request in backend.requests] == [1, 2, 2]

    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
    await ctx.aclose()
    assert not file.parent.exists()


@pytest.mark.anyio
async def test_listing_the_reader_keeps_the_tools_the_same_throughout(scripted):
    def fail():
        raise ValueError("x" * 100_000)

    ctx, backend = scripted([*(call("fail") for _ in range(3)), "done"], tools=[fail, read_output])
    await react(ctx, "s", "u")
    assert all(request.tools == backend.requests[0].tools for request in backend.requests)
    assert all(r["is_error"] and len(r["content"]) < SMALLEST_LIMIT for r in results(backend))
    assert backend.requests[-1].tool_choice == "none"  # The same long result still counts as a repeat.


@pytest.mark.anyio
@pytest.mark.parametrize(("context", "pages"), [(128_000, 0), (None, 3), (16_384, 3), (4096, 13)])
async def test_results_and_pages_follow_the_context(scripted, context, pages):
    lines = [f"{n:03} {'word ' * 19}" for n in range(200)]  # 20 KB

    def read_file():
        return "\n".join(lines)

    def replies():
        yield call("read_file")
        while "199 word" not in (last := results(backend)[-1]["content"]) or "[Excerpt" in last:
            line = re.search(r"More from line=(\d+)", last)
            yield call("read_output", path="1.txt", line=int(line[1]) if line else 1)
        yield "done"

    ctx, backend = scripted(ScriptedBackend(replies(), context_length=context), tools=[read_file])
    if context == 4096:  # Small pages, but no summary among the scripted replies.
        await react(ctx, "s", "u", compact_above=10**6, offload_above=context // 2)
    else:
        await react(ctx, "s", "u")
    assert len(results(backend)) - 1 <= pages
    assert all(line in "".join(r["content"] for r in results(backend)) for line in lines)


def test_the_reader_opens_no_other_file(offload, tmp_path):
    saved = Path(path_in(offload.save("mine")[1]))
    other = Offload()
    (tmp_path / "private.txt").write_text("private")
    (saved.parent / "2.txt").write_text("planted")
    for path in (tmp_path / "private.txt", saved.parent / "2.txt", path_in(other.save("theirs")[1])):
        with pytest.raises(ToolError, match="not a saved tool result"):
            offload.read(str(path))
    other.close()
    assert offload.read(str(saved)) == offload.read(saved.name) == "1: mine"


def test_search_is_literal_and_counts_lines(offload):
    path = path_in(offload.save("a.c\r\nabc\r\nÉté (1)\r\nA.C")[1])
    assert offload.read(path, search="a.c") == "1: a.c\n4: A.C"
    assert offload.read(path, search="a.c", line=2) == "4: A.C"
    assert offload.read(path, search="été (") == "3: Été (1)"
    assert offload.read(path, search="zebra") == "no match"
    for position, reason in [
        ({"line": 5}, "ends before"),
        ({"line": 0}, "starts at"),
        ({"offset": 9}, "only 4"),
    ]:
        with pytest.raises(ToolError, match=reason):
            offload.read(path, **position)


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "é", "北", "🙂"]), st.integers(0, 1500)), min_size=1, max_size=30
    )
)
def test_following_the_pages_gives_the_whole_text(shapes):
    lines = [character * count for character, count in shapes]
    store = Offload()
    _, excerpt = store.save("\n".join(lines) + "\n")
    assert len(excerpt.encode()) < SMALLEST_LIMIT
    rebuilt, position = [""] * len(lines), {}
    while position is not None:
        page = store.read(path_in(excerpt), **position)
        assert len(page.encode()) < SMALLEST_LIMIT
        for number, text in re.findall(r"^(\d+)(?:\+\d+)?: (.*)$", page, re.MULTILINE):
            rebuilt[int(number) - 1] += text
        position = {name: int(value) for name, value in re.findall(r"(line|offset)=(\d+)", page)} or None
    store.close()
    assert rebuilt == lines
