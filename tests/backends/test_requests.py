"""What is sent to each provider, and what is made of its reply."""

import io
import json

import pytest
from PIL import Image
from pydantic import BaseModel

from apollia_core import Budget, Runtime, image_from_bytes, image_from_path, image_from_url, react, text
from apollia_core.backends import Price, Vertex
from apollia_core.errors import BackendError, BackendNotConfigured, UnsupportedContent
from tests.backends.contract import Capital, get_weather
from tests.backends.formats import SIGNATURE, Messages, Reply, vector
from tests.backends.server import Provider, Raw

pytestmark = pytest.mark.anyio
HI = [{"role": "user", "content": "Hi"}]
THOUGHT_AND_CALL = Reply(
    "Let me look.", [("get_weather", {"city": "Lyon"})], reasoning="The user is in Lyon."
)


def only(*names):
    return pytest.mark.parametrize("provider", names, indirect=True)


def picture(kind):
    Image.new("RGB", (2, 2)).save(data := io.BytesIO(), kind)
    return data.getvalue()


async def one_step(llm, provider, messages=HI):
    provider.play(THOUGHT_AND_CALL)
    response = await llm.complete(messages, tools=[get_weather])
    result = {"role": "tool", "tool_call_id": response.tool_calls[0].id, "content": "sun"}
    return json.loads(json.dumps([*messages, response.message, result]))  # as if saved and read back


async def test_an_agent_runs_unchanged(provider):
    def locate(order_id: str) -> str:
        """Say where an order is."""
        return f"{order_id} is in Orléans"

    provider.play(Reply("", [("locate", {"order_id": "A-17"})], reasoning="Hm."), Reply("In Orléans."))
    async with Runtime(backends={"remote": provider.backend()}) as runtime:
        assert (
            await react(runtime.context(tools=[locate]), "Track parcels.", "Where is A-17?") == "In Orléans."
        )
    assert "A-17 is in Orléans" in json.dumps(provider.bodies[1], ensure_ascii=False)


async def test_text_and_reasoning_arrive_whole(provider, llm):
    provider.play(Reply("北京\u2028é\u0085🙂 data: x", reasoning="Thinking."))
    response = await llm.complete(HI, thinking=True)
    assert (response.content, response.reasoning) == ("北京\u2028é\u0085🙂 data: x", "Thinking.")


@only("anthropic")
@pytest.mark.parametrize(
    ("model", "choice", "thinking"),
    [
        ("claude-sonnet-4-5-20250929", "tool", "enabled"),
        ("claude-opus-5", "tool", "adaptive"),
        ("claude-opus-5-5", "tool", "adaptive"),
        ("claude-fable-5-1", "tool", "adaptive"),
    ],
)
async def test_claude_gets_the_tool_choice_and_thinking_that_it_accepts(
    provider, connect, model, choice, thinking
):
    llm = connect(model)
    await llm.complete(HI, tools=[get_weather], tool_choice="get_weather", thinking=True)
    await llm.complete(HI, thinking=True)
    forced, free = provider.bodies
    assert (forced["tool_choice"]["type"], "thinking" in forced) == (choice, False)
    assert free["thinking"]["type"] == thinking


@only("openai")
async def test_stop_strings_work_where_the_api_has_none(provider, llm):
    provider.play(Reply("one two three four"), Reply("one two"))
    stream = llm.stream(HI, stop=["o thr", "four"])
    assert "".join([piece async for piece in stream]) == "one tw"
    assert (stream.response.stop_reason, stream.response.usage.completion_tokens) == ("stop_sequence", 7)
    assert (await llm.complete(HI, stop="o thr")).content == "one two"


async def test_tool_names_that_a_provider_refuses_are_mapped_and_back(provider, llm):
    tools = [{"name": name, "description": "Read."} for name in ("mcp:files/read", "mcp:files.read")]
    await llm.complete(HI, tools=tools)
    sent = [word for word in json.dumps(provider.bodies[0]).split('"') if word.startswith("mcp")]
    provider.play(Reply("", [(sent[1], {})]))
    assert (await llm.complete(HI, tools=tools)).tool_calls[0].name == "mcp:files.read"


@only("anthropic", "openai", "openai-chat", "vertex")
@pytest.mark.parametrize("arguments", ['{"city": "Ly', ""])
async def test_a_call_that_is_cut_off_is_never_a_call(provider, llm, arguments):
    provider.play(Reply("", [("get_weather", arguments)], cut_off=True))
    response = await llm.complete(HI, tools=[get_weather])
    assert (len(response.tool_calls), len(response.malformed_calls)) == (0, 1)


@only("anthropic", "openai", "openai-chat")
async def test_a_call_may_have_no_arguments(provider, llm):
    provider.play(Reply("", [("now", "")]))
    response = await llm.complete(HI, tools=[{"name": "now", "description": "The time."}])
    assert response.tool_calls[0].arguments == {}


@only("ollama")
async def test_ollama_is_made_to_call_through_its_format(provider, llm):
    call = '{"name": "get_weather", "arguments": {"city": "Lyon"}}'
    provider.play(Reply(call), Reply(call), Reply('{"city": "Rome", "is_large": true}'))
    for options in ({"tool_choice": "required"}, {"schema": Capital}):
        response = await llm.complete(HI, tools=[get_weather], **options)
        assert (response.content, response.tool_calls[0].arguments) == ("", {"city": "Lyon"})
    assert (await llm.complete(HI, tools=[get_weather], schema=Capital)).parsed.city == "Rome"
    assert [len(body["format"]["anyOf"]) for body in provider.bodies] == [1, 2, 2]


@only("openai")
async def test_openai_is_strict_only_where_it_can_be_and_takes_any_root(provider, llm):
    class Loose(BaseModel):
        note: str = ""

    provider.play(Reply('{"city": "Rome", "is_large": true}'), Reply("{}"), Reply('{"value": [1, 2]}'))
    await llm.complete(HI, schema=Capital)
    await llm.complete(HI, schema=Loose)
    assert (await llm.complete(HI, schema={"type": "array", "items": {"type": "integer"}})).parsed == [1, 2]
    assert [body["text"]["format"]["strict"] for body in provider.bodies] == [True, False, True]


@only("anthropic", "openai", "vertex")
async def test_signed_reasoning_is_replayed_unless_the_reply_was_edited(provider, llm):
    messages = await one_step(llm, provider, await one_step(llm, provider))
    await llm.complete(messages, tools=[get_weather])
    assert json.dumps(provider.bodies[-1]).count(SIGNATURE) == 2

    messages[3]["content"] = "Edited."
    await llm.complete(messages, tools=[get_weather])
    sent = json.dumps(provider.bodies[-1])
    assert sent.count(SIGNATURE) == 1 and "Edited." in sent


@pytest.mark.parametrize(
    ("provider", "model", "kept"),
    [("anthropic", None, 0), ("anthropic", "claude-haiku-4-5", 1), ("openai", None, 1), ("vertex", None, 1)],
    indirect=["provider"],
)
async def test_after_compaction_only_reasoning_bound_to_the_old_history_goes(provider, connect, model, kept):
    llm = connect(model)
    messages = await one_step(llm, provider)
    messages[0] = {"role": "user", "content": "A summary of what came before."}
    messages = await one_step(llm, provider, messages)
    assert json.dumps(provider.bodies[-1]).count(SIGNATURE) == kept
    await llm.complete(messages, tools=[get_weather])
    assert json.dumps(provider.bodies[-1]).count(SIGNATURE) == kept + 1


@pytest.mark.parametrize("origin", ["anthropic", "openai", "vertex"])
async def test_a_history_moves_to_another_backend_without_its_signatures(provider, llm, origin):
    with Provider(origin) as first:
        async with Runtime(backends={"first": first.backend("another-model")}) as runtime:
            messages = await one_step(runtime.llm, first)
    await llm.complete(messages, tools=[get_weather])
    sent = json.dumps(provider.bodies[0])
    assert SIGNATURE not in sent and "Let me look." in sent and "sun" in sent


@only("anthropic")
async def test_cache_marks_go_on_tools_system_and_history(provider, llm, connect):
    messages = await one_step(llm, provider, [{"role": "system", "content": "Be brief."}, *HI])
    before = json.dumps(messages)
    await llm.complete(messages, tools=[get_weather])
    body = provider.bodies[-1]
    ends = [body["tools"], body["system"], *(turn["content"] for turn in body["messages"])]
    assert ["cache_control" in blocks[-1] for blocks in ends] == [True, True, True, False, True]
    assert json.dumps(messages) == before
    await connect(prompt_caching=False).complete(messages, tools=[get_weather])
    assert "cache_control" not in json.dumps(provider.bodies[-1])


@only("anthropic", "openai", "openai-chat", "vertex")
async def test_cached_tokens_and_cost_read_the_same_everywhere(provider, llm, connect):
    cached = Reply(prompt_tokens=1000, cached_tokens=800, completion_tokens=10)
    provider.play(cached, Reply(prompt_tokens=1000, completion_tokens=10), cached)
    usage = (await llm.complete(HI)).usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (1000, 800, 10)
    assert 0 < usage.cost_usd < (await llm.complete(HI)).usage.cost_usd
    priced = await connect(price=Price(2, 10, cache_read_per_mtok=0.5)).complete(HI)
    assert priced.usage.cost_usd == pytest.approx((200 * 2 + 800 * 0.5 + 10 * 10) / 1e6)


async def test_an_unknown_price_is_not_free_and_cannot_be_budgeted(provider):
    async with Runtime(backends={"remote": provider.backend("home-made-cloud")}) as runtime:
        with pytest.raises(BackendNotConfigured, match="no known price"):
            await runtime.context(budget=Budget(max_cost_usd=1)).llm.complete(HI)
        assert not provider.bodies
        assert (await runtime.llm.complete(HI)).usage.cost_usd is None


@only("ollama")
async def test_ollama_is_free(llm):
    assert (await llm.complete(HI)).usage.cost_usd == 0.0


async def test_the_three_kinds_of_image_reach_the_provider(provider, llm, tmp_path):
    (tmp_path / "photo.png").write_bytes(picture("JPEG"))
    images = [image_from_path(tmp_path / "photo.png"), image_from_bytes(picture("PNG"), "image/png")]
    url, fetched = f"{provider.url}/map.webp", image_from_bytes(picture("WEBP"))
    if provider.name == "ollama":  # It takes no URL, so the image is fetched for it.
        provider.play(Raw(picture("WEBP"), "application/octet-stream"))
    await llm.complete([{"role": "user", "content": [text("Compare."), *images, image_from_url(url)]}])
    sent = json.dumps(provider.bodies[0])
    assert "Compare." in sent and all(image["source"]["data"] in sent for image in images)
    if provider.name == "ollama":
        assert fetched["source"]["data"] in sent and "authorization" not in provider.headers[0]
    else:
        assert url in sent and "image/jpeg" in sent


@only("vertex", "ollama")
async def test_an_image_that_cannot_be_used_is_a_clear_error(provider, llm):
    provider.play(Raw(b"<html>", "image/png"), Raw(b"", "text/plain", 404))
    linked = [{"role": "user", "content": [image_from_url(f"{provider.url}/latest")]}]
    with pytest.raises(UnsupportedContent, match="/latest is not a PNG"):
        await llm.complete(linked)
    with pytest.raises(BackendError, match="could not be fetched: HTTP 404"):
        await llm.complete(linked)
    with pytest.raises(UnsupportedContent, match="not image/gif"):
        await llm.complete([{"role": "user", "content": [image_from_bytes(picture("GIF"))]}])


@pytest.mark.parametrize(
    ("provider", "model"),
    [("openai", None), ("ollama", None), ("vertex", None), ("vertex", "text-embedding-005")],
    indirect=["provider"],
)
async def test_embeddings_keep_their_order_and_are_charged(provider, model):
    texts = ["a" * length for length in range(1, 71)]
    async with Runtime(backends={"remote": provider.backend(model)}) as runtime:
        ctx = runtime.context()
        assert (await ctx.llm.embed_many(texts, backend="remote")).tolist() == list(map(vector, texts))
        assert await ctx.llm.embed("abc", backend="remote") == vector("abc")
        assert ctx.budget.usage.prompt_tokens == 71


@only("anthropic")
async def test_anthropic_says_that_it_cannot_embed(llm):
    with pytest.raises(BackendNotConfigured, match="no embedding API"):
        await llm.embed("abc", backend="remote")


@only("vertex")
async def test_vertex_refreshes_google_credentials_once(provider, connect):
    from google.oauth2.credentials import Credentials

    with Provider("ollama") as sign_in:
        sign_in.checks = False
        sign_in.play(Raw(b'{"access_token": "fresh", "expires_in": 3600}', "application/json"))
        client = {"client_id": "id", "client_secret": "secret", "quota_project_id": "billing"}
        credentials = Credentials(None, refresh_token="old", token_uri=f"{sign_in.url}/token", **client)
        await connect(credentials=credentials, location="europe-west9").complete_many([HI] * 3)
    assert [headers["authorization"] for headers in provider.headers] == ["Bearer fresh"] * 3
    assert (sign_in.paths, provider.headers[0]["x-goog-user-project"]) == (["/token"], "billing")
    assert provider.paths[0].startswith("/v1/projects/parcels/locations/europe-west9/publishers/google/")


@pytest.mark.parametrize(
    ("location", "host"),
    [("global", "aiplatform"), ("eu", "aiplatform.eu.rep"), ("europe-west9", "europe-west9-aiplatform")],
)
def test_vertex_hosts_follow_the_location(location, host):
    assert Vertex("gemini", api_key="k", location=location).base_url == f"https://{host}.googleapis.com"


@pytest.mark.parametrize(
    "fault",
    [{"seed": 7}, {"messages": [{"role": "user", "content": [{"type": "text", "txt": ""}]}]}],
)
def test_the_played_servers_refuse_what_the_sdk_does_not_describe(fault):
    body = {"model": "m", "max_tokens": 1, "stream": True, "messages": []}
    Messages().check_request("/v1/messages", body)
    with pytest.raises((AssertionError, ValueError)):
        Messages().check_request("/v1/messages", body | fault)


@only("anthropic")
async def test_llama_server_gets_what_its_messages_endpoint_would_ignore(provider, connect):
    provider.checks = False
    provider.play(Reply("1"))
    schema = {"type": "integer"}
    await connect("smollm2", llama_cpp_extensions=True).complete(HI, schema=schema, temperature=0)
    extra = provider.bodies[0]["extra_params"]
    assert (extra["temperature"], extra["response_format"]["json_schema"]["schema"]) == (0, schema)


@pytest.mark.parametrize(
    ("provider", "model", "effort", "budget"),
    [
        ("anthropic", "claude-opus-5", '"effort": "low"', '"budget_tokens": 1500'),
        ("anthropic", "claude-haiku-4-5", '"budget_tokens": 4000', '"budget_tokens": 1500'),
        ("openai", "gpt-6-sol", '"effort": "low"', None),
        ("openai-chat", "gpt-5.2", '"reasoning_effort": "low"', None),
        ("openai-chat", "qwen3", '"reasoning_effort": "low"', '"thinking_budget_tokens": 1500'),
        ("vertex", "gemini-3.6-flash", '"thinkingLevel": "LOW"', '"thinkingBudget": 1500'),
        ("vertex", "gemini-2.5-pro", '"thinkingBudget": 1024', '"thinkingBudget": 1500'),
        ("ollama", "qwen3", '"think": "low"', None),
    ],
    indirect=["provider"],
)
async def test_an_effort_and_a_budget_are_sent_or_refused(provider, connect, model, effort, budget):
    llm = connect(model)
    await llm.complete(HI, reasoning_effort="low")
    assert effort in json.dumps(provider.bodies[-1])
    if budget:
        await llm.complete(HI, thinking_budget=1500)
        assert budget in json.dumps(provider.bodies[-1])
    else:
        with pytest.raises(ValueError, match="thinking_budget cannot be sent"):
            await llm.complete(HI, thinking_budget=1500)


@only("ollama", "openai-chat")
@pytest.mark.parametrize("described", [True, False])
async def test_a_server_that_only_enforces_a_schema_is_told_it_in_words(provider, connect, described):
    provider.play(Reply("7"))
    schema = {"type": "integer", "description": "In litres."}
    await connect("qwen3").complete(HI, schema=schema, describe_schema=described)
    assert ("In litres." in json.dumps(provider.bodies[0]["messages"])) == described


@only("ollama")
async def test_ollama_gets_a_plain_type_for_each_parameter(provider, llm):
    def ship(to: Capital, limit: int | None):
        """Ship it."""

    await llm.complete(HI, tools=[ship])
    parameters = provider.bodies[0]["tools"][0]["function"]["parameters"]["properties"]
    assert [parameter["type"] for parameter in parameters.values()] == ["object", "integer"]
