"""The wire format. The official client checks each reply against its own types."""

import codecs
import json

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.shared import ErrorObject

from apollia_core import Runtime, ToolCall
from apollia_core.backends import OpenAI
from apollia_core.errors import BackendError, ContextOverflow
from apollia_core.testing import ScriptedBackend
from apollia_core.types import Finished, MalformedCall, ReasoningDelta, Sampling, TextDelta, Usage
from tests.serve.servers import CHAT, HI, in_thread

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY, "strict": True}}
CALLS = [ToolCall("a", "weather", {"city": "Orléans"}), ToolCall("b", "time", {})]


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [tool("weather", parameters=CITY, strict=True), tool("time", description=None), tool("none")]


class Next(ScriptedBackend):
    """Gives `reply` to every request."""

    def __init__(self):
        self.reply = "Hello there."
        super().__init__(iter(lambda: self.reply, None))


@pytest.fixture(scope="module")
def running():
    backend = Next()
    with in_thread(backend, model_names=["owner/small", "alias"]) as server:
        yield server, backend


@pytest.fixture
def server(running):
    running[1].reply = "Hello there."
    return running[0]


@pytest.fixture
def backend(running, server):
    return running[1]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(response.json()["error"])


def test_a_whole_reply(server):
    completion = server.chat(model="alias")
    [choice] = completion.choices
    assert (completion.model, choice.message.content, choice.finish_reason) == (
        "alias",
        "Hello there.",
        "stop",
    )
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (1, 3)


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream(server, include_usage):
    chunks = list(server.chat(stream=True, stream_options={"include_usage": include_usage}))
    assert len({chunk.id for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 2)
    assert [(c.delta.role, c.delta.content, c.finish_reason) for chunk in chunks for c in chunk.choices] == [
        ("assistant", "Hello", None),
        (None, " there.", None),
        (None, None, "stop"),
    ]
    assert server.post(stream=True).text.endswith("}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_calls_go_out_and_come_back(server, backend, stream):
    backend.reply = CALLS
    if stream:
        tools = [tool("weather", parameters=CITY, strict=True)]
        with server.openai.chat.completions.stream(model="local", messages=HI, tools=tools) as pieces:
            [choice] = pieces.get_final_completion().choices
    else:
        [choice] = server.chat(tools=TOOLS).choices
    assert choice.finish_reason == "tool_calls"
    calls = choice.message.tool_calls
    assert [ToolCall(c.id, c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLS

    results = [{"role": "tool", "tool_call_id": call.id, "content": "12"} for call in calls]
    server.post(messages=[*HI, choice.message.model_dump(), *results]).raise_for_status()
    assert [message.get("name") for message in backend.requests[-1].messages[2:]] == ["weather", "time"]


def test_what_clients_send_reaches_the_backend(server, backend):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    server.chat(
        messages=[
            {"role": "developer", "content": parts},
            {"role": "user", "content": parts, "name": "Ada"},
            {"role": "assistant", "content": None, "refusal": "No.", "tool_calls": None},
            *HI,
        ],
        **{"temperature": 1, "top_p": 0.5, "seed": 7, "presence_penalty": 0.25, "frequency_penalty": 0.75},
        **{"max_completion_tokens": 9, "stop": "END", "reasoning_effort": "none"},
        **{"n": 1, "logprobs": False, "logit_bias": {}, "user": "u", "metadata": {"a": "b"}, "store": False},
        extra_body={"top_k": 3, "min_p": 0.125, "repetition_penalty": 1.5},
    )
    request = backend.requests[-1]
    assert [(m["role"], m["content"]) for m in request.messages[:3]] == [
        ("system", "One\n\ntwo"),
        ("user", "Ada: One\n\ntwo"),
        ("assistant", "No."),
    ]
    assert request.sampling == Sampling(1, 3, 0.5, 0.125, 1.5, 0.25, 0.75, 7)
    assert (request.max_tokens, request.stop, request.thinking) == (9, ("END",), False)


def test_each_parameter_of_the_official_client_is_known_and_may_be_null(server):
    names = CompletionCreateParamsStreaming.__annotations__.keys() - {"messages"}
    assert server.post(**dict.fromkeys(names)).status_code == 200
    for name in names:
        assert server.post(**{name: 0}).json().get("error", {}).get("code") != "unknown_parameter", name


def allowed(mode, name):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool(name)]}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("required", ("required", ["weather", "time", "none"], True)),
        ("none", ("none", ["weather", "time", "none"], True)),
        (tool("time"), ("time", ["weather", "time", "none"], False)),
        (tool("none"), ("required", ["none"], False)),
        (allowed("auto", "time"), ("auto", ["time"], True)),
    ],
)
def test_tool_choice(server, backend, given, expected):
    server.chat(tools=TOOLS, tool_choice=given)
    request = backend.requests[-1]
    assert (request.tool_choice, [t.name for t in request.tools], request.parallel_tool_calls) == expected


def asking(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 0}, "n must"),
        ({"logprobs": True}, "logprobs cannot be sent"),
        ({"logit_bias": {"5": 1}}, "logit_bias cannot be sent"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"functions": [{"name": "a"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"mirostat": 2}, "mirostat"),
        ({"chat_template_kwargs": {"style": "terse"}}, "chat_template_kwargs.style"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"stop": 3}, "stop"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "messages[0]: role"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "function_call"),
        (asking({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}), "fetches no URL"),
        (asking({"type": "file", "file": {"file_id": "a"}}), "only text and images"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "a tool must be"),
        ({"tools": [tool("a", parameters={"properties": 3})]}, "tool 'a'"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool("absent")}, "'absent'"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "absent")}, "'absent'"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": 3}}}, "response_format"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, backend, fields, cause):
    before = len(backend.requests)
    assert cause in refusal(server.post(stream=True, **fields)).message
    assert len(backend.requests) == before


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"top_p": NaN}', b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object(server, body):
    assert "JSON" in refusal(server.http.post(CHAT, content=body)).message


def test_a_body_with_a_bom_and_a_large_one(server):
    for text in ("Hi", "word " * 50_000):
        body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
        assert server.http.post(CHAT, content=codecs.BOM_UTF8 + body).status_code == 200


def test_models_and_routes(server):
    assert [model.id for model in server.openai.models.list()] == ["owner/small", "embedding"]
    assert server.openai.models.retrieve("owner/small").id == "owner/small"
    assert server.chat(model="gpt-4o").model == server.openai.models.retrieve("gpt-4o").id == "owner/small"
    assert refusal(server.post(model="embedding"), 404).code == "model_not_found"
    assert "POST /v1/files" in refusal(server.http.post("/v1/files"), 404).message
    assert refusal(server.http.get(CHAT), 405)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        (ContextOverflow("too long"), 400, "context_length_exceeded"),
        (BackendError("inference failed"), 500, "inference failed"),
        (BackendError("later", retryable=True), 503, "later"),
        (KeyError("private"), 500, "its log has the cause"),
        (MalformedCall("weather(", "it is broken"), 500, "malformed_tool_call"),
    ],
)
def test_a_failure_before_the_first_event_has_a_status(server, backend, reply, status, cause, stream):
    backend.reply = reply
    response = server.post(stream=stream)
    assert cause in str(refusal(response, status))
    assert "private" not in response.text


def test_a_failure_in_a_stream_is_its_last_event(server, backend):
    backend.reply = ["Half", BackendError("inference failed")]
    chunks = server.chat(stream=True)
    assert next(chunks).choices[0].delta.content == "Half"
    with pytest.raises(openai.APIError, match="inference failed"):
        next(chunks)


def test_what_max_tokens_cut_off_is_told_by_the_finish_reason(server, backend):
    backend.reply = '{"city": "Lyon"}'
    [choice] = server.chat(response_format=AS_CITY, max_tokens=1).choices
    assert (choice.message.content, choice.finish_reason) == ('{"city":', "length")
    assert backend.requests[-1].schema == CITY
    backend.reply = [MalformedCall("weather(", "cut off"), "more"]
    [choice] = server.chat(tools=TOOLS, max_tokens=1).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")


def test_json_that_does_not_fit_is_an_error(server, backend):
    backend.reply = '{"town": "Lyon"}'
    assert refusal(server.post(response_format=AS_CITY), 500).code == "invalid_output"


def test_our_own_backend_reads_reasoning_and_usage():
    class Thinking(ScriptedBackend):
        async def generate(self, request):
            for event in (ReasoningDelta("Hm."), TextDelta("Yes."), Finished("end_turn", Usage(9, 2, 5))):
                yield event

    with in_thread(Thinking([])) as server:
        remote = OpenAI("local", base_url=f"{server.url}/v1", api_key="none")
        with Runtime(backends={"remote": remote}) as runtime:
            response = runtime.blocking.complete(HI, thinking=True, repeat_penalty=1.1)
        assert (response.reasoning, response.content, response.usage.cached_tokens) == ("Hm.", "Yes.", 5)
        assert server.post().json()["choices"][0]["message"]["reasoning_content"] == "Hm."
