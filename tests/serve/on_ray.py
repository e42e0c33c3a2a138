"""Ray Serve and Ray Data on a private, local Ray. It is too slow for the default run: `make ray`."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from apollia_core.bench.running.server import free_port
from apollia_core.serve import Settings
from tests.serve.servers import CHAT, Client, raw_request, until

KEY = "sk-test-7f3a"
ROUND_ROBIN = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
TRADES = ["bakery", "garage", "library", "harbour", "clinic", "theatre"]

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def port(chat_model, embedding_model):
    """Starts Ray, and gives the port of its HTTP proxy. Ray reads some of these variables when imported."""
    assert "ray" not in sys.modules
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the clouds' metadata services where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps the node on loopback, on Linux too.
        patch.setenv("RAY_enable_worker_prestart", "0")
        import ray
        from ray import serve

        try:
            context = ray.init(
                "local",
                num_cpus=4,
                include_dashboard=False,
                log_to_driver=False,
                object_store_memory=256 * 2**20,
            )
            patch.setenv("RAY_ADDRESS", context.address_info["gcs_address"])
            port = free_port()
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            yield port
            serve.shutdown()
        finally:
            ray.shutdown()


@contextmanager
def two_replicas(port, model, runtime=(), **deployment):
    from ray import serve

    from apollia_core.serve.ray import build_app

    settings = Settings(api_key=KEY, max_body_bytes=100_000)
    options = {"num_replicas": 2, "health_check_period_s": 2, **deployment}
    serve.run(build_app(model, settings, deployment=options, cache_tokens=4096, **dict(runtime)))
    client = Client(f"http://127.0.0.1:{port}", KEY)
    try:
        with client.http:
            yield client
    finally:
        serve.delete("default")


def cached_share(server):
    """Six agents, each with its own instructions, ask four questions each in no order."""
    requests = [(trade, number) for trade in TRADES for number in range(4)]
    random.Random(0).shuffle(requests)
    cached = total = 0
    for trade, number in requests:
        rules = " ".join(f"{trade} rule {n}: desk {n * 7} opens at {n}." for n in range(12))
        messages = [{"role": "system", "content": rules}, {"role": "user", "content": f"Rule {number}?"}]
        usage = server.chat(messages=messages, max_tokens=1).usage
        cached, total = cached + usage.prompt_tokens_details.cached_tokens, total + usage.prompt_tokens
    prefilled = server.samples("apollia_prefilled_tokens_total")
    print(f"\n{cached} of {total} prompt tokens cached ({cached / total:.1%}); evaluated: {prefilled}")
    assert len(prefilled) == 2
    assert min(prefilled) > max(prefilled) / 3, "one replica did most of the work"
    return cached / total


def engines():
    return [p for p in psutil.Process().children(recursive=True) if is_engine(p)]


def is_engine(process):
    try:
        return "ServeReplica:default:Engine" in " ".join(process.cmdline())
    except psutil.Error:
        return False


def test_prefix_routing_beats_round_robin_and_outlives_a_replica(port, chat_model, embedding_model):
    with two_replicas(
        port, chat_model, request_router_config={"request_router_class": ROUND_ROBIN}
    ) as server:
        in_turn = cached_share(server)
    with two_replicas(port, chat_model, {"embedding_model": embedding_model}) as server:
        assert cached_share(server) > in_turn + 0.1

        chunks = list(server.chat(stream=True, max_tokens=4, temperature=0))
        assert (len(chunks) > 2, chunks[-1].choices[0].finish_reason) == (True, "length")
        [embedded] = server.http.post("/v1/embeddings", json={"input": "a cat"}).json()["data"]
        assert len(embedded["embedding"]) == 384
        assert server.post(n=2).json()["error"]["param"] == "n"
        assert server.post({"authorization": ""}).status_code == 401
        assert server.http.post(CHAT, content=b" " * 200_000).status_code == 413
        endless = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "minItems": 900}}}
        generated = server.metric("apollia_generated_tokens_total")
        with server.send(raw_request(f"Authorization: Bearer {KEY}", response_format=endless)):
            until(lambda: server.metric("apollia_active_requests"))
        until(server.is_idle)
        assert server.metric("apollia_generated_tokens_total") < generated + 900

        until(lambda: len(engines()) == 2)
        victim = engines()[0]
        victim.kill()
        asked = [[{"role": "user", "content": f"{trade} " * 20}] for trade in TRADES * 2]
        statuses = [server.post(messages=messages, max_tokens=1).status_code for messages in asked]
        print("after one replica was killed:", statuses)
        assert set(statuses) <= {200, 503}
        assert statuses.count(200) >= len(statuses) - 1  # One may be under way before Ray knows.
        until(lambda: len(server.samples("apollia_cache_tokens")) == 2, 300)
        assert victim not in engines()


def test_batches(port, chat_model, embedding_model):
    import ray.data

    from apollia_core.serve.ray import Complete, Embed

    def run(rows, kind, **arguments):
        mapped = ray.data.from_items(rows, override_num_blocks=1).map_batches(
            kind, fn_constructor_kwargs=arguments, batch_size=8, compute=ray.data.ActorPoolStrategy(size=1)
        )
        return mapped.take_all()

    question = {"role": "user", "content": "What is the capital of France?"}
    call = {"id": "1", "type": "function", "function": {"name": "atlas", "arguments": "{}"}}
    looked_up = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Paris"},
    ]
    chats = [[question], [{"role": "narrator"}], [question, *looked_up], [question] * 100]
    options = {"temperature": 0, "max_tokens": 12, "runtime": {"context_length": 512}}
    rows = run([{"chat": chat} for chat in chats], Complete, model=chat_model, column="chat", **options)
    assert [row["error"].partition(":")[0] for row in rows] == ["", "ValueError", "", "ContextOverflow"]
    assert "Paris" in rows[0]["content"]
    assert (json.loads(rows[0]["tool_calls"]), rows[0]["prompt_tokens"] > 10) == ([], True)

    rows = run(
        [{"text": text} for text in ("a cat", "a kitten", "tax returns")], Embed, model=embedding_model
    )
    cat, kitten, tax = (np.asarray(row["embedding"]) for row in rows)
    assert cat @ kitten > cat @ tax + 0.3


def test_the_manuals_examples(port, chat_model, tmp_path):
    """They are fenced as `py`, which keeps them from the docs' own test: it would start Ray unguarded."""
    page = (Path(__file__).parents[2] / "docs/embedding.md").read_text()
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)
    assert len(blocks) == 2
    assert os.environ["RAY_ADDRESS"].startswith("127.0.0.1:")
    for block in blocks:
        script = block.replace("ibm-granite/granite-4.0-350m", str(chat_model)).replace("8000", str(port))
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=600)
