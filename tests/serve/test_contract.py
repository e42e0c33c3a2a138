"""Our own remote backends against our own server, in each format, on a real model."""

import pytest

from apollia_core import Runtime
from apollia_core.backends import Anthropic, OpenAI
from tests.backends.contract import FRANCE, Contract, Subject
from tests.serve.servers import serving


@pytest.fixture(scope="module")
def served(chat_model):
    with Runtime(chat_model, context_length=2048) as runtime, serving(runtime) as server:
        yield runtime, server.url


@pytest.fixture(params=["chat", "responses", "messages"])
def subject(request, served):
    local, url = served
    if request.param == "messages":
        backend = Anthropic("any", base_url=url, api_key="none")
    else:
        backend = OpenAI("any", base_url=f"{url}/v1", api_key="none", api=request.param)
    with Runtime(backends={"remote": backend}) as runtime:
        yield Subject(runtime, lambda: local.stats().active_requests == 0)


def only(*formats):
    return pytest.mark.parametrize("subject", formats, indirect=True)


class TestOwnServer(Contract):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @only("chat", "responses")
    async def test_log_probabilities_cross_the_wire(self, subject, served):
        options = {"temperature": 0, "max_tokens": 16, "top_logprobs": 2}
        remote, local = (
            await subject.llm.complete(FRANCE, **options),
            await served[0].llm.complete(FRANCE, **options),
        )
        assert [token.utf8 for token in remote.logprobs[:4]] == [token.utf8 for token in local.logprobs[:4]]
        assert remote.logprobs[0].top[1].logprob == pytest.approx(local.logprobs[0].top[1].logprob, abs=0.1)

    @only("responses", "messages")
    async def test_counting(self, subject):
        used = (await subject.llm.complete(FRANCE, max_tokens=1)).usage
        assert await subject.llm.count_tokens(FRANCE) == used.prompt_tokens

    @only("chat")
    async def test_raw_prompts_biases_and_patterns(self, subject, served):
        llm = subject.llm
        raw = await llm.complete_raw("1, 2, 3,", temperature=0, max_tokens=3, top_logprobs=1)
        assert raw.content == "".join(token.token for token in raw.logprobs) == " 4,"
        (token,) = await served[0].llm.tokenize(" fish")
        assert (await llm.complete(FRANCE, logit_bias={token: 100}, max_tokens=2)).content == " fish fish"
        assert (await llm.complete(FRANCE, regex=r"\d{3}")).content.isdigit()
        assert (await llm.complete(FRANCE, choices=["Paris", "Rome"], temperature=0)).content == "Paris"
