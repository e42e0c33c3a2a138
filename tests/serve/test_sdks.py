"""A streamed tool loop on Granite from each SDK, which is given only the server's URL and a dummy key."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent

from apollia_core import Runtime
from tests.serve.servers import serving

pytestmark = pytest.mark.anyio
QUESTION = "Where is order A-17?"
ASKED = [{"role": "user", "content": QUESTION}]
ORDER = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
NAMED = {"name": "get_delivery_status", "description": "Say where an order is."}
WHOLE, INSIDE_THE_CALL = 100, 20  # tokens


@pytest.fixture(scope="module")
def server(tool_model):
    with Runtime(tool_model, context_length=2048) as runtime, serving(runtime) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    for name, url in (("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url)):
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", "none")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    agents.set_tracing_disabled(True)  # It would send traces to OpenAI.


async def openai_chat(tool, limit):
    messages, tools = [*ASKED], [{"type": "function", "function": NAMED | {"parameters": ORDER}}]
    while True:
        with (
            openai.OpenAI() as client,
            client.chat.completions.stream(
                model="gpt-4o", messages=messages, tools=tools, temperature=0, max_tokens=limit
            ) as stream,
        ):
            reply = stream.get_final_completion().choices[0].message
        if not reply.tool_calls:
            return reply.content
        (call,) = reply.tool_calls
        messages += [
            reply,
            {"role": "tool", "tool_call_id": call.id, "content": tool(**json.loads(call.function.arguments))},
        ]


async def openai_responses(tool, limit):
    items, tools = [*ASKED], [{"type": "function", "parameters": ORDER, **NAMED}]
    while True:
        with (
            openai.OpenAI() as client,
            client.responses.stream(
                model="gpt-4o", input=items, tools=tools, temperature=0, max_output_tokens=limit
            ) as stream,
        ):
            reply = stream.get_final_response()
        if (call := reply.output[-1]).type != "function_call":
            return reply.output_text
        items += [
            *reply.output,
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": tool(**json.loads(call.arguments)),
            },
        ]


async def openai_agents(tool, limit):
    settings = agents.ModelSettings(temperature=0, max_tokens=limit)
    result = agents.Runner.run_streamed(
        agents.Agent("a", tools=[agents.function_tool(tool)], model_settings=settings), QUESTION, max_turns=3
    )
    async for _ in result.stream_events():
        pass
    return result.final_output


async def anthropic_runner(tool, limit):
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(
            model="claude-sonnet-5-6",
            max_tokens=limit,
            messages=ASKED,
            tools=[anthropic.beta_tool(tool)],
            stream=True,
            extra_body={"temperature": 0},
        )
        return runner.until_done().content[0].text


async def pydantic_agent(tool, limit):
    agent = pydantic_ai.Agent(
        "openai:gpt-4o", tools=[tool], model_settings={"temperature": 0, "max_tokens": limit}
    )
    async with agent, agent.run_stream(QUESTION) as result:
        return await result.get_output()


async def langchain_agent(tool, limit):
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(temperature=0, max_tokens=limit), [tool])
    return "".join(
        piece.text
        for piece, _ in agent.stream({"messages": ASKED}, stream_mode="messages")
        if piece.type != "tool"
    )


@pytest.mark.parametrize(
    "loop", [openai_chat, openai_responses, openai_agents, anthropic_runner, pydantic_agent, langchain_agent]
)
async def test_a_tool_loop_passes_and_a_cut_off_call_is_not_run(loop):
    asked = []

    def get_delivery_status(order_id: str = "none") -> str:
        """Say where an order is."""
        asked.append(order_id)
        return f"Order {order_id} is in Lyon."

    assert "Lyon" in await loop(get_delivery_status, WHOLE)
    assert asked == ["A-17"]
    with suppress(Exception):  # Each has its own way to give up.
        await loop(get_delivery_status, INSIDE_THE_CALL)
    assert asked == ["A-17"]


def test_that_limit_does_fall_inside_the_arguments(server):
    tools = [{"type": "function", "function": NAMED | {"parameters": ORDER}}]
    text = server.post(
        messages=ASKED, tools=tools, temperature=0, max_tokens=INSIDE_THE_CALL, stream=True
    ).text
    assert '"name":"get_delivery_status"' in text and "(cut off)" in text


@pytest.mark.skipif(not shutil.which("npm"), reason="it needs Node.js")
def test_vercel(tmp_path):
    install = ["npm", "install", "--prefix", tmp_path, "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(
        [*install, "--prefer-offline", "ai@6.0.357", "@ai-sdk/openai@3.0.141", "zod@4"],
        check=True,
        timeout=300,
    )
    script = shutil.copy(Path(__file__).with_name("vercel.mjs"), tmp_path)
    subprocess.run(["node", script], env=os.environ, check=True, timeout=300)


def test_completions_and_tokens(server):
    asked = {
        "model": "a",
        "prompt": ["1, 2, 3,", "a, b, c,"],
        "n": 2,
        "max_tokens": 2,
        "temperature": 0,
        "logprobs": 1,
    }
    with openai.OpenAI() as client:
        whole = client.completions.create(**asked)
        streamed = [""] * 4
        for chunk in client.completions.create(**asked, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed == [" 4", " 4", " d,", " d,"]
    assert whole.choices[2].logprobs.tokens == [" d", ","]
    tokens = [
        server.http.post("/tokenize", json={"content": text}).json()["tokens"] for text in asked["prompt"]
    ]
    assert whole.usage.prompt_tokens == sum(map(len, tokens))
    assert server.http.post("/detokenize", json={"tokens": tokens[0]}).json()["content"] == "1, 2, 3,"
    shown = server.http.post("/apply-template", json={"messages": ASKED}).json()
    assert QUESTION in shown["prompt"]
    assert server.anthropic.messages.count_tokens(model="a", messages=ASKED).input_tokens == len(
        shown["tokens"]
    )
    several = server.chat(messages=ASKED, n=3, seed=1, temperature=2, max_tokens=8, logprobs=True)
    assert len({choice.message.content for choice in several.choices}) == 3
    assert several.usage.prompt_tokens == len(shown["tokens"])
