import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def chat_model():
    from apollia_core.models import resolve

    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")


@pytest.fixture(scope="session")
def embedding_model():
    from apollia_core.models import resolve

    return resolve("sentence-transformers/all-MiniLM-L6-v2:F16")


@pytest.fixture(scope="session")
def rerank_model():
    from apollia_core.models import resolve

    return resolve("cross-encoder/ms-marco-MiniLM-L6-v2:F16")


@pytest.fixture(scope="session")
def tool_model():
    from apollia_core.models import resolve

    return resolve("ibm-granite/granite-4.0-350m:Q8_0")


@pytest.fixture(scope="session")
def small_vocabulary(chat_model):
    from apollia_core.libllama.model import Model
    from apollia_core.libllama.vocabulary import Vocabulary

    return Vocabulary(Model(chat_model, vocab_only=True))
