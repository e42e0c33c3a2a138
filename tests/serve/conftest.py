import pytest

from tests.engine.random_models import write_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Quick to run, and it never ends a greedy reply by itself."""
    return write_model(tmp_path_factory.mktemp("serve") / "tiny.gguf", "llama")
