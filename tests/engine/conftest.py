import pytest

from tests.engine.random_models import ARCHITECTURES, write_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    return {name: write_model(folder / f"{name}.gguf", name) for name in ARCHITECTURES}
