"""What the caller chose is sent or refused, and nothing else is. Each provider's quirks are met."""

import json

import pytest

from apollia_core import Conversation, Runtime, image_from_bytes, react
from apollia_core.backends import OpenAI
from apollia_core.errors import BackendError
from tests.backends.contract import Capital, get_weather
from tests.backends.formats import Reply
from tests.backends.server import Raw, Status
from tests.backends.test_requests import HI, only, picture

pytestmark = pytest.mark.anyio


def stream(*events):
    return Raw("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode(), "text/event-stream")


def chunks(*deltas, reason="stop"):
    return stream(
        *({"choices": [{"delta": delta}]} for delta in deltas), {"choices": [{"finish_reason": reason}]}
    )


async def test_only_a_chosen_temperature_is_sent(provider):
    async with Runtime(backends={"remote": provider.backend()}) as runtime:
        await runtime.llm.complete(HI)
        await react(runtime.context(), "s", "u")
        for chosen in (0, 0.7):
            await runtime.llm.complete(HI, temperature=chosen)
    sent = list(map(json.dumps, provider.bodies))
    assert "temperature" not in sent[0] + sent[1]
    assert '"temperature": 0.0' in sent[2] and '"temperature": 0.7' in sent[3]


@pytest.mark.parametrize(
    "setting",
    [
        {"top_p": 0.25},
        {"top_k": 25},
        {"min_p": 0.25},
        {"seed": 25},
        {"presence_penalty": 0.25},
        {"frequency_penalty": 0.25},
        {"repeat_penalty": 1.25},
    ],
    ids=lambda setting: next(iter(setting)),
)
async def test_each_sampling_setting_is_sent_or_refused(provider, llm, setting):
    ((name, value),) = setting.items()
    try:
        await llm.complete(HI, **setting)
    except ValueError as error:
        assert f"{name} cannot be sent" in str(error) and not provider.bodies
    else:
        assert f": {value}" in json.dumps(provider.bodies[0])


async def test_a_value_that_asks_for_nothing_is_not_refused(llm):
    assert (await llm.complete(HI, top_k=0, top_p=1, min_p=0, repeat_penalty=1, presence_penalty=0)).content


@pytest.mark.parametrize(
    ("provider", "model", "thinking", "sent", "refusal"),
    [
        (
            "anthropic",
            None,
            False,
            '"type": "disabled"',
            "thinking.type.disabled is not supported for this model",
        ),
        (
            "openai",
            "gpt-6-pro",
            False,
            '"effort": "none"',
            "Unsupported value: 'none' is not supported with this model.",
        ),
        ("openai-chat", "qwen3", False, "enable_thinking", "property 'chat_template_kwargs' is unsupported"),
        ("ollama", None, True, '"think": true', '"llama3" does not support thinking'),
    ],
    indirect=["provider"],
)
async def test_thinking_is_switched_where_the_model_can(provider, connect, model, thinking, sent, refusal):
    llm = connect(model)
    provider.play(Reply(), Status(400, "The tools are wrong."), Status(400, refusal))
    await llm.complete(HI, thinking=thinking)
    with pytest.raises(BackendError, match="tools are wrong"):
        await llm.complete(HI, thinking=thinking)
    for _ in range(2):
        assert (await llm.complete(HI, thinking=thinking)).content
    assert [sent in json.dumps(body) for body in provider.bodies] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("provider", "model"),
    [("openai", "gpt-6-pro"), ("openai-chat", "qwen3"), ("vertex", None)],
    indirect=["provider"],
)
async def test_a_summary_asks_for_nothing_that_could_be_refused_or_starve_it(provider, model):
    turns = [{"role": role, "content": "word " * 200} for role in ("user", "assistant")] * 4
    async with Runtime(backends={"remote": provider.backend(model)}) as runtime:
        await react(runtime.context(), "s", "u", history=Conversation(turns), compact_above=1500)
    summary = json.dumps(provider.bodies[0])
    assert "summarise the conversation" in summary
    assert not any(
        word in summary for word in ("chat_template_kwargs", "effort", "thinking", "_tokens", "Tokens")
    )


@only("openai-chat")
async def test_geminis_signature_goes_back_with_its_call(provider, connect):
    signed = {"google": {"thought_signature": "U0lH"}}
    function = {"name": "get_weather", "arguments": '{"city": "Lyon"}'}
    provider.checks = False
    provider.play(chunks({"tool_calls": [{"id": "a", "function": function, "extra_content": signed}]}))
    llm = connect("gemini-3.6-flash")
    reply = await llm.complete(HI, tools=[get_weather])
    await llm.complete([*HI, reply.message, {"role": "tool", "tool_call_id": "a", "content": "sun"}])
    assert provider.bodies[1]["messages"][1]["tool_calls"][0]["extra_content"] == signed


@only("openai-chat")
@pytest.mark.parametrize("index", [{}, {"index": 0}], ids=["no index", "always 0"])
async def test_pieces_of_calls_find_their_call(provider, llm, index):
    def pieces(id, city):
        yield {
            "tool_calls": [{"id": id, "function": {"name": "get_weather", "arguments": '{"city": '}, **index}]
        }
        yield {"tool_calls": [{"function": {"arguments": f'"{city}"}}'}, **index}]}

    provider.play(chunks(*pieces("a", "Lyon"), *pieces("b", "Paris")))
    calls = (await llm.complete(HI, tools=[get_weather])).tool_calls
    assert [(call.id, call.arguments["city"]) for call in calls] == [("a", "Lyon"), ("b", "Paris")]


@only("openai-chat")
async def test_content_may_be_a_list_and_an_unknown_ending_fails(provider, llm):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    provider.play(
        chunks({"content": [thought, {"type": "text", "text": "Yes."}]}),
        chunks({"content": "a"}, reason="aborted"),
    )
    reply = await llm.complete(HI)
    assert (reply.reasoning, reply.content) == ("Hm.", "Yes.")
    with pytest.raises(BackendError, match="aborted"):
        await llm.complete(HI)


def test_azure_gets_the_api_in_which_reasoning_models_take_tools():
    assert OpenAI("mine", base_url="https://lab.openai.azure.com/openai/v1").api == "responses"
    assert OpenAI("gpt-6-sol", base_url="https://lab.services.ai.azure.com/openai/v1").api == "responses"
    assert OpenAI("deepseek", base_url="https://lab.services.ai.azure.com/openai/v1").api == "chat"


@only("anthropic")
async def test_claude_gets_a_root_union_in_words(provider, llm):
    either = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("id", "email")]
    await llm.complete(
        HI, tools=[{"name": "find", "description": "Find.", "input_schema": {"anyOf": either}}]
    )
    (tool,) = provider.bodies[0]["tools"]
    assert (
        list(tool["input_schema"]["properties"]) == ["id", "email"]
        and '"required": ["id"]' in tool["description"]
    )


@only("vertex")
async def test_gemini_gets_lone_references_and_names_that_start_with_no_digit(provider, llm):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node", "description": "The next."}}}
    schema = {"properties": {"first": {"$ref": "#/$defs/node"}}, "$defs": {"node": node}}
    tools = [{"name": "3d_render", "description": "Draw.", "input_schema": schema}]
    await llm.complete(HI, tools=tools, tool_choice="3d_render")
    (declared,) = provider.bodies[0]["tools"][0]["functionDeclarations"]
    assert declared["name"].startswith("_3d_render")
    assert declared["parametersJsonSchema"]["$defs"]["node"]["properties"]["next"].keys() == {
        "anyOf",
        "description",
    }
    assert provider.bodies[0]["toolConfig"]["functionCallingConfig"]["allowedFunctionNames"] == [
        declared["name"]
    ]
    provider.play(Reply("", [(declared["name"], {})]))
    assert (await llm.complete(HI, tools=tools)).tool_calls[0].name == "3d_render"


@only("vertex")
@pytest.mark.parametrize("choice", ["auto", "none"])
async def test_older_gemini_gets_tools_or_a_json_type_but_not_both(provider, connect, choice):
    provider.play(Reply('{"city": "Rome", "is_large": true}'))
    await connect("gemini-2.5-pro").complete(HI, tools=[get_weather], tool_choice=choice, schema=Capital)
    sent = json.dumps(provider.bodies[0])
    assert ("functionDeclarations" in sent) != ("responseMimeType" in sent) and "is_large" in sent


@only("ollama")
async def test_ollama_keeps_its_own_context_size_and_gets_call_ids(provider, llm, connect):
    call = {"id": "a1", "function": {"name": "get_weather", "arguments": {}}}
    await llm.complete(
        [
            *HI,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a1", "content": "sun"},
        ]
    )
    await connect(context_length=999).complete(HI)
    assert [body["options"].get("num_ctx") for body in provider.bodies] == [None, 999]
    _, reply, result = provider.bodies[0]["messages"]
    assert reply["tool_calls"][0]["id"] == result["tool_call_id"] == "a1"


def test_a_host_is_priced_by_its_own_table():
    assert OpenAI("gpt-4o").price.provider == "openai"
    assert OpenAI("gpt-4o", base_url="http://localhost:8000/v1").price is None
    assert OpenAI("gpt-4o", base_url="http://localhost:4000", api_key_env="OPENAI_API_KEY").price
    assert "groq" in OpenAI("llama-3.3-70b-versatile", base_url="https://api.groq.com/openai/v1").price.url


@only("openai-chat")
async def test_a_server_that_passes_over_a_setting_is_found_out(connect):
    llm = connect("qwen3")
    with pytest.raises(BackendError, match="no log probabilities"):
        await llm.complete(HI, logprobs=True)


@only("openai-chat")
async def test_a_server_that_passes_over_a_pattern_is_found_out(provider, connect):
    provider.checks = False
    with pytest.raises(BackendError, match="did not hold the reply to the regex"):
        await connect("qwen3").complete(HI, regex=r"\d+")


@only("vertex", "ollama")
async def test_log_probabilities_are_read(provider, llm):
    chosen, other = {"token": "Hi", "logProbability": -0.5}, {"token": "Yo", "logProbability": -1.0}
    result = {"chosenCandidates": [chosen], "topCandidates": [{"candidates": [chosen, other]}]}
    gemini = {
        "candidates": [
            {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP", "logprobsResult": result}
        ]
    }
    top = [{"token": "Hi", "logprob": -0.5}, {"token": "Yo", "logprob": -1.0}]
    ollama = {
        "model": "m",
        "message": {"role": "assistant", "content": "Hi"},
        "done": True,
        "logprobs": [top[0] | {"top_logprobs": top}],
    }
    provider.format.check_event(event := gemini if provider.name == "vertex" else ollama)
    provider.play(Raw(provider.format.frame(event).encode(), provider.format.content_type))
    (token,) = (await llm.complete(HI, top_logprobs=2)).logprobs
    assert (token.token, token.logprob, token.top[1].token) == ("Hi", -0.5, "Yo")


async def test_an_image_in_a_tools_result_reaches_every_provider(provider, llm):
    image = image_from_bytes(picture("PNG"))
    calls = [{"id": id, "function": {"name": "look", "arguments": {}}} for id in "ab"]
    results = [
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "A map."}, image]},
        {"role": "tool", "tool_call_id": "b", "content": "none"},
    ]
    await llm.complete([*HI, {"role": "assistant", "tool_calls": calls}, *results])
    sent = json.dumps(provider.bodies[0])
    assert sent.count(image["source"]["data"]) == 1 and "A map." in sent
