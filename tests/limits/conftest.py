import pytest

from apollia_core import Runtime
from tests.backends.server import PROVIDERS, Provider
from tests.engine.random_models import write_model


@pytest.fixture
def tiny_model(tmp_path):
    return write_model(tmp_path / "tiny.gguf", "llama")


@pytest.fixture(params=["local", *PROVIDERS])
def runtime(request, tiny_model):
    """A runtime on each backend in turn."""
    if request.param == "local":
        with Runtime(tiny_model, threads=1) as runtime:
            yield runtime
    else:
        with Provider(request.param) as server, Runtime(backends={"remote": server.backend()}) as runtime:
            server.checks = False
            yield runtime
