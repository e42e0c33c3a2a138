import pytest

from apollia_core import Runtime
from tests.backends.contract import Contract, Subject


class TestRemote(Contract):
    @pytest.fixture
    def subject(self, provider):
        with Runtime(backends={provider.name: provider.backend(context_length=4096)}) as runtime:
            yield Subject(runtime, provider.hung_up.is_set, provider)


@pytest.fixture(scope="module")
def local_runtime(chat_model):
    with Runtime(chat_model, context_length=2048) as runtime:
        yield runtime


class TestLocal(Contract):
    @pytest.fixture
    def subject(self, local_runtime):
        return Subject(local_runtime, lambda: local_runtime.stats().active_requests == 0)
