"""Parses output and gathers the events, checking on the way what must hold for any input."""

import itertools
import json
from dataclasses import dataclass, field

from apollia_core.toolcalls import ToolCallParser


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    malformed: list = field(default_factory=list)
    started: list = field(default_factory=list)


def parse(dialect, output, tools=None, *, cuts=(), reasoning_open=False):
    data = output.encode() if isinstance(output, str) else output
    parser = ToolCallParser(dialect, tools, reasoning_open=reasoning_open)
    edges = [0, *sorted(cuts), len(data)]
    events = [event for at, end in itertools.pairwise(edges) for event in parser.feed(data[at:end])]
    reply, open_call, streamed = Reply(), None, ""
    for event in events + parser.close():
        if event.kind in ("text", "reasoning"):
            assert open_call is None and event.text
            setattr(reply, event.kind, getattr(reply, event.kind) + event.text)
        elif event.kind == "call_start":
            assert open_call is None
            open_call, streamed = event.name, ""
            reply.started.append(event.name)
        elif event.kind == "arguments":
            assert open_call is not None
            streamed += event.text
        elif event.kind == "call":
            assert event.name == open_call
            if "\\ud" not in streamed.lower() and len(streamed) < 4000:  # json's own limits
                assert json.loads(streamed) == event.arguments
            reply.calls.append((event.name, event.arguments))
            open_call = None
        else:
            assert event.kind == "malformed" and event.reason
            reply.malformed.append((event.text, event.reason))
            open_call = None
    assert open_call is None
    return reply


def parse_every_way(dialect, output, tools=None, **options):
    size = len(output.encode() if isinstance(output, str) else output)
    whole = parse(dialect, output, tools, **options)
    for cuts in [range(size), *([cut] for cut in range(size))]:
        assert parse(dialect, output, tools, cuts=cuts, **options) == whole, cuts
    return whole
