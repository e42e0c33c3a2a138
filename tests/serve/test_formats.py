"""Responses and Messages, and what all formats share. The official clients check each reply's types."""

import json
import logging

import anthropic
import anyio
import openai
import pytest
from langchain_openai import ChatOpenAI
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from apollia_core import ToolCall
from apollia_core.errors import ContextOverflow
from apollia_core.serve import Settings, bodies
from apollia_core.testing import ScriptedBackend
from apollia_core.types import CallDelta, Finished, MalformedCall, ReasoningDelta, TextDelta, Usage
from tests.serve.servers import CHAT, HI, in_thread

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY}
CALL = ToolCall("call_1", "weather", {"city": "Orléans"})
USAGE = Usage(9, 4, 5)
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HI, "tools": [{"type": "function", "function": FUNCTION}]},
    RESPONSES: {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {"messages": HI, "max_tokens": 99, "tools": [{"name": "weather", "input_schema": CITY}]},
}


def written(*pieces):
    return [CallDelta(CALL.id, CALL.name, piece) for piece in pieces]


WHOLE = [
    ReasoningDelta("Hm."),
    TextDelta("Let me look."),
    *written('{"city"', ': "Orléans"}'),
    CALL,
    Finished("tool_use", USAGE),
]
CUT = [*written('{"city": "Orl'), MalformedCall("", "cut off"), Finished("max_tokens", USAGE)]
UNFIT = [*written('{"city": 3}'), MalformedCall("", "it does not fit"), Finished("end_turn", USAGE)]


class Playing(ScriptedBackend):
    events = WHOLE

    async def generate(self, request):
        self.request = request
        for event in self.events:
            if isinstance(event, Exception):
                raise event
            if isinstance(event, float):
                await anyio.sleep(event)
            else:
                yield event


@pytest.fixture(scope="module")
def running():
    with in_thread(backend := Playing([]), model_names=["small"], keep_alive_secs=0.2) as server:
        yield server, backend


@pytest.fixture
def server(running):
    running[1].events = WHOLE
    return running[0]


@pytest.fixture
def backend(running, server):
    return running[1]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_go_out_and_come_back(server, backend, stream):
    asked = BODIES[RESPONSES] | {
        "model": "gpt-6",
        "instructions": "Be brief.",
        "reasoning": {"effort": "low"},
    }
    if stream:
        with server.openai.responses.stream(**asked) as events:
            pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
            response = events.get_final_response()
        assert pieces == ['{"city"', ': "Orléans"', "}"]
    else:
        response = server.openai.responses.create(**asked)
    thought, _, call = response.output
    assert (thought.summary[0].text, response.output_text, json.loads(call.arguments)) == (
        "Hm.",
        "Let me look.",
        CALL.arguments,
    )
    assert (response.model, response.usage.input_tokens_details.cached_tokens) == ("small", 5)
    assert (backend.request.messages[0]["content"], backend.request.reasoning_effort) == ("Be brief.", "low")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    server.openai.responses.create(model="a", input=[*HI, *response.output, result])
    _, reply, answer = backend.request.messages
    assert (reply["reasoning"], reply["content"], len(reply["tool_calls"])) == ("Hm.", "Let me look.", 1)
    assert (answer["name"], answer["content"]) == ("weather", "sun")


def test_custom_tools_and_namespaces_keep_their_shape(server, backend):
    backend.events = [
        ToolCall("a", "patch", {"input": "+x"}),
        ToolCall("b", "sky.weather", {}),
        Finished("tool_use", USAGE),
    ]
    inner = [{"type": "function", **FUNCTION}]
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "", "tools": inner},
    ]
    custom, nested = server.openai.responses.create(model="a", input="Hi", tools=tools).output
    assert (custom.type, custom.input, nested.namespace, nested.name) == (
        "custom_tool_call",
        "+x",
        "sky",
        "weather",
    )
    server.openai.responses.create(model="a", input=[*HI, custom, nested], tools=tools)
    calls = [call["function"] for call in backend.request.messages[1]["tool_calls"]]
    assert calls == [
        {"name": "patch", "arguments": {"input": "+x"}},
        {"name": "sky.weather", "arguments": {}},
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_messages_go_out_and_come_back(server, backend, stream):
    asked = BODIES[MESSAGES] | {
        "model": "claude",
        "system": "Be brief.",
        "thinking": {"type": "enabled", "budget_tokens": 7},
    }
    if stream:
        with server.anthropic.messages.stream(**asked) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**asked)
    thought, text, call = message.content
    assert (thought.thinking, text.text, call.input, message.stop_reason) == (
        "Hm.",
        "Let me look.",
        CALL.arguments,
        "tool_use",
    )
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (4, 5)
    assert (backend.request.thinking, backend.request.thinking_budget) == (True, 7)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "no", "is_error": True}
    history = [*HI, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    server.anthropic.messages.create(**asked | {"messages": history})
    assert (backend.request.messages[2]["reasoning"], backend.request.messages[3]["is_error"]) == (
        "Hm.",
        True,
    )


def test_the_key_may_come_as_anthropic_sends_it():
    with in_thread(Playing([]), api_key="sk-1") as server:
        for key, status in (("sk-1", 200), ("sk-2", 401)):
            headers = {"authorization": "", "x-api-key": key}
            assert server.http.post(MESSAGES, json=BODIES[MESSAGES], headers=headers).status_code == status


@pytest.mark.parametrize("events", [CUT, UNFIT], ids=["cut off", "does not fit"])
def test_a_broken_call_looks_runnable_to_no_client(server, backend, events):
    backend.events = events
    chunks = [
        line[6:]
        for line in server.post(stream=True, **BODIES[CHAT]).text.splitlines()
        if "tool_calls" in line
    ]
    sofar = ""
    for chunk in chunks:  # Some clients run a call as soon as its arguments parse.
        sofar += json.loads(chunk)["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"]
        with pytest.raises(json.JSONDecodeError):
            json.loads(sofar)
    assert sofar.startswith('{"city": ')

    langchain = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", streaming=True, max_retries=0)
    if events is CUT:  # It mends unfinished JSON.
        reply = langchain.bind_tools([FUNCTION]).invoke("Hi")
        assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)
    else:
        with pytest.raises(openai.APIError, match="does not fit"):
            langchain.bind_tools([FUNCTION]).invoke("Hi")

    stream = server.http.post(RESPONSES, json=BODIES[RESPONSES] | {"stream": True}).text
    assert ".done" not in stream and '"output":[]' in stream.rpartition("event: response.")[2]
    with (
        pytest.raises(anthropic.APIError, match="tool call"),
        server.anthropic.messages.stream(model="a", **BODIES[MESSAGES]) as pieces,
    ):
        pieces.get_final_message()


@pytest.mark.parametrize("path", BODIES)
def test_a_silent_stream_is_kept_alive_and_can_still_fail(server, backend, path):
    backend.events = [0.7, *WHOLE]
    text = server.http.post(path, json=BODIES[path] | {"stream": True}).text
    assert text.startswith(": keep-alive\n\n: keep-alive\n\n") and "Let me look." in text
    backend.events = [0.5, ContextOverflow("", 9, 8)]
    assert "context_length_exceeded" in server.http.post(path, json=BODIES[path] | {"stream": True}).text
    assert server.http.post(path, json=BODIES[path]).status_code == 400


def test_an_overflow_reads_as_other_servers_write_it(server, backend):
    for error in (ContextOverflow("long", 9, 8), ContextOverflow("long")):
        backend.events = [error]
        message = server.post().json()["error"]["message"]
        assert "exceeds the available context size" in message and message.startswith("prompt is too long")


@pytest.mark.parametrize(
    ("fields", "field", "value"),
    [
        ({"max_tokens": -1}, "max_tokens", None),
        ({"stop": ["", "END"]}, "stop", ("END",)),
        ({"stop": ""}, "stop", ()),
        ({"reasoning_effort": "low"}, "reasoning_effort", "low"),
        ({"thinking_budget_tokens": -1}, "thinking_budget", None),
    ],
)
def test_values_that_real_clients_send(server, backend, fields, field, value):
    server.post(top_k=-1, **fields).raise_for_status()
    assert (getattr(backend.request, field), backend.request.sampling.top_k) == (value, 0)


def test_a_history_may_hold_a_cut_off_call_and_an_empty_result(server, backend):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Orl'}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": None},
    ]
    server.post(messages=[*HI, *history]).raise_for_status()
    _, reply, result = backend.request.messages
    assert (list(reply["tool_calls"][0]["function"]["arguments"].values()), result["content"]) == (
        ['{"city": "Orl'],
        "",
    )


def test_what_changes_no_answer_is_logged_once_and_each_request_has_its_line(server, caplog):
    bodies.note_ignored.cache_clear()
    with caplog.at_level(logging.INFO, "apollia_core.serve"):
        for _ in range(2):
            server.post(
                verbosity="low", keep_alive="5m", messages=[{"role": "user", "content": "private"}]
            ).raise_for_status()
        server.http.get("/a\x1b".replace("\x1b", "%1b"), params={"key": "private"})
        server.http.get("/health")
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("apollia_core")]
    assert [
        sum(word in line for line in lines) for word in ("verbosity", "keep_alive", "private", "\x1b", "404")
    ] == [1, 1, 0, 0, 1]
    assert (
        sum(
            f"POST {CHAT} 200 prompt_tokens=9 cached_tokens=5 completion_tokens=4 first_byte_ms=" in line
            for line in lines
        )
        == 2
    )


def test_a_reply_names_the_real_model():
    names = Settings(model_names=["text-embedding-3-small", "gpt-4o"]).named_after(
        "owner/small:Q8_0", "owner/embedder"
    )
    assert {names.answering_as(name) for name in ("gpt-4o", "other", None)} == {"owner/small:Q8_0"}
    assert not names.names_chat_model("owner/embedder")


def test_each_parameter_of_the_official_clients_is_known(server):
    kinds = {
        RESPONSES: ResponseCreateParamsStreaming,
        MESSAGES: anthropic.types.MessageCreateParams.__args__[0],
    }
    for path, kind in kinds.items():
        for name in kind.__annotations__:
            reply = server.http.post(path, json=BODIES[path] | {name: 0}).json()
            assert (reply.get("error") or {}).get("code") != "unknown_parameter", name


LINKED = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "'web_search'"),
        (RESPONSES, {"background": True}, "background"),
        (
            RESPONSES,
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": "http://127.0.0.1/a"}]}
                ]
            },
            "no URL",
        ),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "built-in"),
        (MESSAGES, {"messages": [{"role": "user", "content": [LINKED]}]}, "no URL"),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [LINKED]}]}]},
            "no URL",
        ),
        ("/v1/completions", {"prompt": "a", "echo": True}, "echo"),
        ("/tokenize", {"content": "a"}, "has no tokenize"),
    ],
)
def test_what_would_change_the_answer_is_refused(server, path, fields, cause):
    response = server.http.post(path, json=BODIES.get(path, {}) | fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
