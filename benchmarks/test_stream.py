import time
from functools import partial

import anyio

from apollia_core.bench.suites import stream
from benchmarks import timing


def carry(transport, copies):
    assert anyio.run(transport, stream.PIECES * copies) == b"".join(stream.PIECES).decode() * copies


def test_token_stream_is_twenty_times_as_fast_as_a_memory_stream(hold):
    ours = partial(carry, stream.through_token_stream, 20 * 30)
    theirs = partial(carry, stream.through_memory_stream, 30)
    hold(ours, theirs, at_most=1)
    timing.hold(ours, theirs, at_most=1, clock=time.perf_counter)  # A late wake-up takes no CPU time.
