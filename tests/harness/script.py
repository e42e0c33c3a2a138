"""Shorthand for scripted replies and for reading what the model was sent."""

import itertools

from apollia_core import ToolCall

_ids = itertools.count()


def call(name, /, **arguments):
    return ToolCall(f"call_{next(_ids)}", name, arguments)


def results(backend):
    return [message for message in backend.requests[-1].messages if message["role"] == "tool"]


def assert_calls_keep_their_results(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            assert waiting.pop(0) == message["tool_call_id"]
        else:
            assert not waiting
            waiting = [c["id"] for c in message.get("tool_calls", ())]
    assert not waiting
