import os

import pytest

from benchmarks import timing
from tests.conftest import anyio_backend, chat_model, embedding_model, tool_model

__all__ = ["anyio_backend", "chat_model", "embedding_model", "tool_model"]

# Both sides of a timed gate get one thread: idle threads spin, and that would count as CPU time.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(params=[timing.hold, timing.fails_when_slowed], ids=["gate", "twin"])
def hold(request):
    """Runs a timed test twice: as it is, and with a slowed subject that must fail."""
    return request.param
