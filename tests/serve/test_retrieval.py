import httpx2
import numpy as np
import pytest

from apollia_core import Runtime
from apollia_core.serve import create_app
from apollia_core.testing import ScriptedBackend

pytestmark = pytest.mark.anyio

DOCUMENTS = ["It will rain tomorrow.", {"text": "The parcel is in Lyon."}, "Parcels are sent by post."]


@pytest.fixture(scope="module")
def runtime(embedding_model, rerank_model, tmp_path_factory):
    (marked := tmp_path_factory.mktemp("models") / "e5-small.gguf").symlink_to(embedding_model)
    models = {"embedding_model": marked, "rerank_model": rerank_model}
    with Runtime(backends={"scripted": ScriptedBackend([])}, threads=1, **models) as runtime:
        yield runtime


@pytest.fixture
async def http(runtime):
    transport = httpx2.ASGITransport(create_app(runtime))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost/v1") as http:
        yield http


async def test_a_query_is_embedded_as_a_query(runtime, http):
    (expected,) = await runtime.embedder().embed(["cats"], kind="query")
    assert np.dot(await runtime.llm.embed("cats", kind="query"), expected) > 0.9999
    assert np.dot(await runtime.llm.embed("cats"), expected) < 0.99
    reply = await http.post("/embeddings", json={"input": "cats", "input_type": "query"})
    assert np.dot(reply.json()["data"][0]["embedding"], expected) > 0.9999


async def test_rerank(http):
    body = {"query": "Where is the parcel?", "documents": DOCUMENTS, "top_n": 2, "return_documents": True}
    reply = (await http.post("/rerank", json=body)).raise_for_status().json()
    first, second = reply["results"]
    assert (first["index"], first["document"], second["index"]) == (1, DOCUMENTS[1], 2)
    assert 1 > first["relevance_score"] > second["relevance_score"] > 0
    assert reply["usage"]["total_tokens"] > 30


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"documents": []}, 400),
        ({"documents": [{"title": "x"}]}, 400),
        ({"documents": ["x"] * 2049}, 400),
        ({"query": "word " * 300}, 400),
        ({"top_n": 0}, 400),
        ({"max_tokens_per_doc": 5}, 400),
    ],
)
async def test_rerank_refuses(http, change, status):
    reply = await http.post("/rerank", json={"query": "parcel", "documents": DOCUMENTS} | change)
    assert (reply.status_code, bool(reply.json()["error"]["message"])) == (status, True)
