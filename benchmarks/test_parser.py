import json

import pytest

from apollia_core.bench.suites import parser
from benchmarks.timing import repeated


def marked_up(arguments):
    return (parser.OPEN + parser.call_json(arguments) + parser.CLOSE).encode()


def test_streaming_a_short_call_is_five_times_as_fast_as_jiter_for_each_chunk(hold):
    arguments = parser.file_arguments(200)
    marked, bare = map(parser.in_chunks, (marked_up(arguments), parser.call_json(arguments).encode()))
    assert parser.stream_ours(marked) == parser.stream_jiter(bare) == arguments
    # Equal numbers of chunks.
    ours, jiter = (
        repeated(len(bare), parser.stream_ours, marked),
        repeated(len(marked), parser.stream_jiter, bare),
    )
    hold(ours, jiter, at_most=1 / 5)


def test_a_chunk_of_a_megabyte_costs_no_more_than_a_chunk_of_a_short_call(hold):
    short, long = (parser.in_chunks(marked_up(parser.file_arguments(size))) for size in (200, 1_000_000))
    assert parser.stream_ours(long) == parser.file_arguments(1_000_000)
    as_many_chunks = repeated(len(long) // len(short), parser.stream_ours, short)
    hold(repeated(1, parser.stream_ours, long), as_many_chunks, at_most=1)


@pytest.mark.parametrize("size", parser.SIZES.values())
@pytest.mark.parametrize("shape", [parser.file_arguments, parser.record_arguments])
def test_a_whole_call_is_read_as_fast_as_json_loads_reads_its_arguments(hold, shape, size):
    arguments, count = shape(size), 1 + 200_000 // size
    output, alone = marked_up(arguments), json.dumps(arguments, ensure_ascii=False)
    assert parser.whole_ours(output) == arguments
    hold(repeated(count, parser.whole_ours, output), repeated(count, json.loads, alone), at_most=1)
