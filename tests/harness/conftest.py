import pytest

from apollia_core import Runtime
from apollia_core.testing import ScriptedBackend


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def scripted():
    """Makes a context on a list of replies or a backend, and returns both."""
    runtimes = []

    def make(replies=(), **options):
        backend = replies if hasattr(replies, "generate") else ScriptedBackend(replies)
        runtimes.append(Runtime(backends={"scripted": backend}))
        return runtimes[-1].context(**options), backend

    yield make
    for runtime in runtimes:
        runtime.close()
