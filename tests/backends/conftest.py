import pytest

from apollia_core import Runtime
from tests.backends.server import PROVIDERS, Provider

pytest.register_assert_rewrite("tests.backends.contract")


@pytest.fixture(autouse=True)
def no_ambient_keys(monkeypatch):
    for provider in ("ANTHROPIC", "OPENAI", "VERTEX", "OLLAMA"):
        monkeypatch.delenv(f"{provider}_API_KEY", raising=False)
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT", raising=False)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("apollia_core.llm.router.FIRST_BACKOFF_SECS", 0.001)


@pytest.fixture(params=PROVIDERS)
def provider(request):
    with Provider(request.param) as server:
        yield server


@pytest.fixture
def connect(provider):
    """Gives the `LlmProxy` of a runtime whose one backend is `provider`, built with these options."""
    runtimes = []

    def connect(model=None, **options):
        runtimes.append(Runtime(backends={"remote": provider.backend(model, **options)}))
        return runtimes[-1].llm

    yield connect
    for runtime in runtimes:
        runtime.close()


@pytest.fixture
def llm(connect):
    return connect()
