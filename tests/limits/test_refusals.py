"""Past each limit of docs/limits.md, the refusal is quick, takes little memory and harms no later call."""

import resource
import time
from contextlib import contextmanager
from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest

from apollia_core import McpServer, Runtime, ToolCallParser, VectorIndex, image_from_path, react
from apollia_core.errors import BackendError, ContextOverflow, ModelLoadError
from apollia_core.harness.mcp.connection import _list_tools
from apollia_core.libllama.model import Model
from apollia_core.libllama.vocabulary import Vocabulary
from apollia_core.schemas.limits import MAX_ARGUMENT_DEPTH, MAX_SCHEMA_DEPTH
from apollia_core.types import ToolSpec
from tests.backends.formats import Reply
from tests.backends.server import Provider, Raw
from tests.engine.random_models import TEMPLATE, write_model

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "Hi"}]
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@contextmanager
def capped(mebibytes=96):
    """Allow this much more memory, and CPU time enough only for work that stops early."""
    before, started = resource.getrlimit(resource.RLIMIT_DATA), time.process_time()
    if psutil.LINUX:
        cap = psutil.Process().memory_info().data + (mebibytes << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert time.process_time() - started < 5


@contextmanager
def refused(error, cause, **cap):
    with capped(**cap), pytest.raises(error, match=cause):
        yield


async def answers(runtime):
    return bool((await runtime.llm.complete(HI, max_tokens=3, temperature=0)).content)


def nested(value, levels, key="items"):
    for _ in range(levels):
        value = {key: value}
    return value


def calling(arguments):
    call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
    return [
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "."},
    ]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux applies the cap")
def test_the_cap_is_real():
    with refused(MemoryError, None):
        bytearray(1 << 30)


async def test_a_100_megabyte_prompt(runtime):
    assert await answers(runtime)
    prompt = "word " * 20_000_000
    with refused(ContextOverflow, "the prompt has"):
        await runtime.llm.chat("Be brief.", prompt)
    with refused(ContextOverflow, "the prompt has"):
        await react(runtime.context(), "Be brief.", prompt)
    assert await answers(runtime)


async def test_nesting_10000_deep_or_without_end(runtime):
    assert await answers(runtime)
    deep, cycle, doubling = nested({}, 10_000), {}, {}
    cycle["anyOf"] = [cycle, cycle]
    for _ in range(40):
        doubling = {"anyOf": [doubling, doubling]}
    for schema, cause in [(deep, "100 levels"), (cycle, "100 levels"), (doubling, "200,000 values")]:
        with refused(ValueError, cause):
            await runtime.llm.complete(HI, schema=schema)
    for tool in ({"name": "f", "description": "", "input_schema": deep}, ToolSpec("f", "", deep)):
        with refused(ValueError, "tool 'f'.* 100 levels"):
            await runtime.llm.complete(HI, tools=[tool])
        with refused(ValueError, "tool 'f'.* 100 levels"):
            await react(runtime.context(), "Be brief.", "Hi", tools=[tool])
    for arguments, cause in [(deep, "256 levels"), ('{"a":' * 10_000 + "1" + "}" * 10_000, "not JSON|256")]:
        with refused(ValueError, rf"messages\[1\].*({cause})"):
            await runtime.llm.complete(calling(arguments))
    assert await answers(runtime)


async def test_nesting_right_up_to_the_limits_works(runtime):
    schema = {"properties": {"a": nested({"type": "integer"}, MAX_SCHEMA_DEPTH - 3)}}
    tools = [{"name": "f", "description": "", "input_schema": schema}]
    for messages, offered in [(HI, tools), (calling(nested(1, MAX_ARGUMENT_DEPTH, "a")), None)]:
        assert (await runtime.llm.complete(messages, tools=offered, max_tokens=1)).usage.prompt_tokens


async def test_a_template_that_loops(tmp_path):
    always = write_model(tmp_path / "always.gguf", "llama", template=LOOP)
    with Runtime(write_model(tmp_path / "usual.gguf", "llama"), threads=1):  # Imports, outside the cap.
        pass
    with refused(ModelLoadError, "template.*too long"), Runtime(always, threads=1):
        pass
    template = f"{{% if messages[0].content == 'Loop' %}}{LOOP}{{% endif %}}{TEMPLATE}"
    async with Runtime(write_model(tmp_path / "sometimes.gguf", "llama", template=template)) as runtime:
        with refused(ValueError, "template.*too long"):
            await runtime.llm.chat("Loop", "Hi")
        assert await answers(runtime)


@pytest.mark.parametrize("kept", [0, 3, 10, 30, 3000, 100_000, -1000])
async def test_a_truncated_model(tiny_model, kept):
    whole = tiny_model.read_bytes()
    tiny_model.write_bytes(whole[:kept])
    runtime = Runtime(tiny_model, threads=1)
    with refused(ModelLoadError, tiny_model.name):
        await answers(runtime)
    tiny_model.write_bytes(whole)
    assert await answers(runtime)
    await runtime.aclose()


@pytest.mark.parametrize("family", ["deepseek-llm", "gpt-4o", "tekken"])
def test_an_endless_word_does_not_overflow_the_tokenizers_stack(tmp_path, family):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(family)
    writer.add_token_list([*gguf.vocab.bytes_to_unicode().values(), "ab"])
    writer.add_token_merges(["a b"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    model = Model(tmp_path / "vocabulary.gguf", vocab_only=True)
    vocabulary = Vocabulary(model)
    for unit in ("a", " ", "=.", "\n/"):
        text = "Read: " + unit * (60_000 // len(unit))
        assert b"".join(vocabulary.pieces[token] for token in vocabulary.tokenize(text)) == text.encode()
    model.close()


def test_an_image_of_ten_gigabytes(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        file.truncate(10**10)
    with refused(ValueError, "larger than 50 MiB"):
        image_from_path(file.name)


@pytest.mark.parametrize("name", ["ollama", "openai-chat"])  # JSON lines, and server-sent events
async def test_a_servers_event_that_never_ends(name):
    with Provider(name) as server, Runtime(backends={"remote": server.backend(max_retries=0)}) as runtime:
        assert await answers(runtime)
        server.play(Raw(b"data: " + b"x" * (65 << 20), server.format.content_type))
        with refused(BackendError, "64 MiB|exceeded", mebibytes=256):
            await runtime.llm.complete(HI)
        assert await answers(runtime)


async def test_a_servers_call_nested_too_deeply_is_malformed():
    with Provider("openai-chat") as server, Runtime(backends={"remote": server.backend()}) as runtime:
        server.play(Reply(calls=[("f", nested(1, MAX_ARGUMENT_DEPTH + 1))]))
        response = await runtime.llm.complete(HI)
    assert not response.tool_calls and "256 levels" in response.malformed_calls[0].reason


@pytest.mark.parametrize(
    ("dialect", "call"),
    [
        ("qwen3_xml", f"<function={'f' * 1025}>\n</function>"),
        ("hermes", '{"name": "f", "arguments": {"a": ' + "[" * 10_000 + "]" * 10_000 + "}}"),
        ("hermes", '{"name": "f", "arguments": {"a": ' + "1" * 100_001 + "}}"),
    ],
    ids=["name", "depth", "number"],
)
def test_a_models_call_past_the_parsers_limits(dialect, call):
    parser = ToolCallParser(dialect)
    with capped():
        kinds = [event.kind for event in parser.feed(f"<tool_call>\n{call}\n</tool_call>") + parser.close()]
    assert "malformed" in kinds and "call" not in kinds


async def test_an_mcp_servers_endless_list_of_tools():
    async def list_tools(cursor, cache_mode):
        return SimpleNamespace(tools=[], next_cursor="more")

    client = SimpleNamespace(server_capabilities=SimpleNamespace(tools={}), list_tools=list_tools)
    with refused(ValueError, "1000 pages"):
        await _list_tools(client)


async def test_a_memory_query_and_metadata(tmp_path):
    async with Runtime() as runtime:
        memory = runtime.context(memory=tmp_path / "agent.db").memory
        await memory.record("a parcel")
        with refused(ValueError, "50,000"):
            await memory.search(" ".join(map(str, range(60_000))))
        with refused(ValueError, "metadata"):
            await memory.record("deep", metadata=nested(1, 100_000))
        assert len(await memory.search("parcel")) == 1


def test_a_vectors_dimensions_and_length():
    with refused(ValueError, "4,?096"):
        VectorIndex(10**9)
    with refused(ValueError, "length|large"):
        VectorIndex(2, "l2").add([1], np.full((1, 2), 1e16))


def test_a_settings_file_nested_too_deeply(tmp_path):
    (tmp_path / "deep.toml").write_text("fallback = " + "[" * 100_000)
    with refused(ValueError, "not valid TOML"):
        Runtime(config=tmp_path / "deep.toml")
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with refused(ValueError, "not JSON"):
        McpServer.load(tmp_path / "deep.json")
