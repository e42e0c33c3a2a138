from functools import partial

import pytest
from anyio.from_thread import start_blocking_portal

from apollia_core.bench.suites import backends


@pytest.fixture(scope="module")
def player():
    with backends.player() as address:
        yield address


@pytest.mark.parametrize(("tokens", "replies"), [(20, 4), (500, 1)])
@pytest.mark.parametrize("provider", backends.PROVIDERS)
def test_a_streamed_reply_costs_at_most_a_tenth_more_than_with_the_bare_sdk(
    hold, player, provider, tokens, replies
):
    async def read(ask):
        for _ in range(replies):
            assert await ask() == " word" * tokens

    (backend, sdk), url = backends.PROVIDERS[provider], f"{player}/{tokens}"
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(backends.through_proxy(backend, url)) as ours,
        portal.wrap_async_context_manager(sdk(url)) as bare,
    ):
        hold(partial(portal.call, read, ours), partial(portal.call, read, bare), at_most=1.1)
