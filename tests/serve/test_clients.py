"""Other people's clients against the command, on a real model."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Literal

import numpy as np
import openai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.serve.servers import as_command

KEY = "sk-test-7f3a"
NODE_CLIENT = "openai@7.83.0"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def server(chat_model, embedding_model):
    options = ["--embedding-model", embedding_model, "--name", "small", "--context-length", "1024", "--quiet"]
    with as_command(chat_model, *options, key=KEY) as server:
        yield server
        assert server.output().count("\n") == 1, server.output()


def test_python_client(server):
    request = {
        "model": "small",
        "messages": QUESTION,
        "temperature": 0,
        "max_completion_tokens": 60,
        "stop": ".",
    }
    completions = server.openai.chat.completions
    assert "Paris" in completions.create(**request).choices[0].message.content
    with completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in streamed.choices[0].message.content
    cached = streamed.usage.prompt_tokens_details.cached_tokens
    assert cached == streamed.usage.prompt_tokens - 1
    assert server.metric("apollia_cached_tokens_total") >= cached
    assert server.metric("apollia_http_first_byte_seconds_count", endpoint="chat") >= 2

    del request["stop"]
    assert completions.parse(**request, response_format=Place).choices[0].message.parsed == Place(
        city="Paris"
    )
    tools = [openai.pydantic_function_tool(Place)]
    called = completions.parse(**request, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert isinstance(called.choices[0].message.tool_calls[0].function.parsed_arguments, Place)
    request["messages"] = [{"role": "user", "content": 'Repeat this JSON: {"city": "Paris"}'}]
    anything = completions.create(**request, response_format={"type": "json_object"})
    assert json.loads(anything.choices[0].message.content).keys()

    with pytest.raises(openai.BadRequestError) as refused:
        server.chat(messages=[{"role": "user", "content": "word " * 2000}], stream=True)
    assert refused.value.code == "context_length_exceeded"


def test_embeddings(server):
    texts = ["a cat", "a kitten", "quarterly tax returns"]
    name = server.openai.models.list().data[1].id
    floats = server.openai.embeddings.create(model=name, input=texts, encoding_format="float", dimensions=384)
    vectors = np.array([item.embedding for item in floats.data])
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3
    assert floats.usage.prompt_tokens == 4 + 4 + 5  # Each text lies between [CLS] and [SEP].

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as plain:  # It asks for base64.
        [packed] = plain.embeddings.create(model=name, input=texts[0]).data
    np.testing.assert_allclose(packed.embedding, vectors[0], atol=2e-3)


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"input": [5, 6]}, 400, "input"),
        ({"input": [[5, 6]]}, 400, "input"),
        ({"input": ""}, 400, "input"),
        ({"input": []}, 400, "input"),
        ({"input": None}, 400, "input"),
        ({"input": ["a"] * 2049}, 400, "input"),
        ({"dimensions": 64}, 400, "dimensions"),
        ({"encoding_format": "int8"}, 400, "encoding_format"),
    ],
)
def test_embeddings_that_cannot_be_made(server, fields, status, param):
    response = server.http.post("/v1/embeddings", json={"input": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


@pytest.mark.anyio
async def test_a_pydantic_ai_agent_uses_its_tool(server):
    asked = []

    def locate(order_id: Literal["A-17", "B-204"]) -> str:
        """Say where an order is."""
        asked.append(order_id)
        return "The order is in Lyon."

    def settings(run):  # So small a model calls a tool only when it must.
        choice = "none" if asked else "required"
        return {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False, "tool_choice": choice}

    model = OpenAIChatModel("small", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY))
    async with Agent(model, tools=[locate], model_settings=settings) as agent:
        result = await agent.run("Where is order A-17?")
    assert asked == ["A-17"]
    called, answered = result.all_messages()[1::2]
    assert answered.text == result.output != ""
    assert answered.usage.input_tokens > called.usage.input_tokens + called.usage.output_tokens


@pytest.mark.skipif(not shutil.which("npm"), reason="it needs Node.js")
def test_node_client(server, tmp_path):
    install = ["npm", "install", "--prefix", tmp_path, "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run([*install, "--prefer-offline", NODE_CLIENT], check=True, timeout=300)
    script = shutil.copy(Path(__file__).with_name("client.mjs"), tmp_path)
    environment = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
    subprocess.run(["node", script], env=environment, check=True, timeout=300)
