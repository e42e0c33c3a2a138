"""ToolCallParser on one hermes call: streamed in 4-byte chunks, and fed whole."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from apollia_core.bench.report.results import OURS, Metric, Report, Sample, Skipped, seconds_per_call
from apollia_core.toolcalls import ToolCallParser

PER_CHUNK = Metric("time per chunk", "ns", "lower")
PER_CALL = Metric("time per call", "µs", "lower")
JITER = "jiter, parsing the prefix again"
TRANSFORMERS = "transformers ResponseParser"
JSON = "json.loads"
SIZES = {"200 B": 200, "4 KB": 4_000, "1 MB": 1_000_000}

_CHUNK = 4
OPEN, CLOSE = "<tool_call>\n", "\n</tool_call>"
_JITER_LIMIT = 32_000  # Its cost per chunk grows with the call: a megabyte would take minutes.
_RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
        "content": {"content": "text"},
    },
}


def file_arguments(size: int) -> dict[str, Any]:
    """Source code in one string, with its escapes and some accents."""
    line = 'def greet(name):\n    return f"Bonjour {name}, votre colis est arrivé."\n'
    body = line * (size // len(line) + 1)
    return {"path": "src/greet.py", "overwrite": True, "content": body[: int((size - 60) * 0.93)]}


def record_arguments(size: int) -> dict[str, Any]:
    """Many small values."""
    rows = [{"id": n, "sku": f"TX-{n}", "price": n / 4, "sold": n % 2 == 0} for n in range(size // 62)]
    return {"table": "stock", "rows": rows}


def run(report: Report) -> None:
    at_least = 0.03 if report.settings.quick else 0.2
    for label, size in SIZES.items():
        arguments = file_arguments(size)
        body = call_json(arguments)
        output = (OPEN + body + CLOSE).encode()
        systems = {OURS: partial(_per_chunk, stream_ours, in_chunks(output), arguments, at_least)}
        if size <= _JITER_LIMIT:  # jiter is spared the markers.
            systems[JITER] = partial(_per_chunk, stream_jiter, in_chunks(body.encode()), arguments, at_least)
            if report.settings.peers:  # It takes only text, so its chunks are four characters.
                chunks = in_chunks(output.decode())
                systems[TRANSFORMERS] = partial(_per_chunk, _stream_transformers, chunks, arguments, at_least)
        report.interleave(f"streamed, {label}", systems)
    for shape, make in (("a file", file_arguments), ("records", record_arguments)):
        for label, size in SIZES.items():
            arguments = make(size)
            output, alone = (
                (OPEN + call_json(arguments) + CLOSE).encode(),
                json.dumps(arguments, ensure_ascii=False),
            )
            report.interleave(
                f"whole, {shape}, {label}",
                {
                    OURS: partial(_per_call, partial(whole_ours, output), arguments, at_least),
                    JSON: partial(_per_call, partial(json.loads, alone), arguments, at_least),
                },
            )
    report.note(
        "Whole: ours also makes a parser and reads the markup; json.loads gets the arguments, as str."
    )


def call_json(arguments: dict[str, Any]) -> str:
    return json.dumps({"name": "write", "arguments": arguments}, ensure_ascii=False)


def in_chunks(output: Sequence[Any]) -> list[Any]:
    return [output[at : at + _CHUNK] for at in range(0, len(output), _CHUNK)]


def _seconds(parse: Callable[[], Any], arguments: dict[str, Any], at_least: float) -> float:
    if parse() != arguments:
        raise AssertionError("the arguments that were read are not those that were written")
    return seconds_per_call(parse, at_least=at_least)


def _per_chunk(
    stream: Callable[[list[Any]], Any], chunks: list[Any], arguments: dict[str, Any], at_least: float
) -> Sample:
    return {PER_CHUNK: 1e9 * _seconds(partial(stream, chunks), arguments, at_least) / len(chunks)}


def _per_call(parse: Callable[[], Any], arguments: dict[str, Any], at_least: float) -> Sample:
    return {PER_CALL: 1e6 * _seconds(parse, arguments, at_least)}


def whole_ours(output: bytes) -> Any:
    return ToolCallParser("hermes").feed(output)[-1].arguments


def stream_ours(chunks: list[bytes]) -> Any:
    parser = ToolCallParser("hermes")
    for chunk in chunks:
        events = parser.feed(chunk)
    return events[-1].arguments


def stream_jiter(chunks: list[bytes]) -> Any:
    try:
        from jiter import from_json
    except ImportError:
        raise Skipped("pip install jiter") from None
    prefix = b""
    for chunk in chunks:
        prefix += chunk
        call = from_json(prefix, partial_mode="trailing-strings")
    return call["arguments"]


def _stream_transformers(chunks: list[str]) -> Any:
    parser = _response_parser()()
    for chunk in chunks:
        parser.feed(chunk)
    return parser.finalize()[0]["tool_calls"][0]["arguments"]


@cache
def _response_parser() -> Callable[[], Any]:
    try:
        parsing = importlib.import_module("transformers.utils.chat_parsing.response_parser")
    except ImportError:
        raise Skipped("pip install 'transformers>=5.27'") from None
    return partial(parsing.ResponseParser, parsing.load_response_template(_RESPONSE_TEMPLATE), prefix="")
