"""Fuzz the call parser under AddressSanitizer and UndefinedBehaviorSanitizer.

python scripts/sanitize.py address scripts/fuzz_parser.py [--seconds 60] [--seed 0]
"""

import argparse
import random
import time

from apollia_core.toolcalls import DIALECTS
from apollia_core.toolcalls.writing import write_calls
from tests.toolcalls.replies import parse
from tests.toolcalls.strategies import EXAMPLE, fragments, tool_for
from tests.toolcalls.test_cases import CASES


def fuzz(seconds: float, seed: int) -> None:
    starts = [(case["dialect"], case["input"], case["tools"]) for case in CASES]
    for name, dialect in DIALECTS.items():
        starts += [(name, write_calls(s, [EXAMPLE] * 2), [tool_for(EXAMPLE)]) for s in dialect.syntaxes]
    markers = {name: [text.encode() for text in fragments(dialect)] for name, dialect in DIALECTS.items()}
    draw, deadline, inputs = random.Random(seed), time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        dialect, text, tools = draw.choice(starts)
        output = text.encode()[:2000]
        for _ in range(draw.randint(1, 5)):
            at, source = draw.randint(0, len(output)), draw.randint(0, len(output))
            marker = draw.choice(markers[dialect])
            choices = [b"", marker, marker * draw.choice([2, 300]), draw.randbytes(2), output[source:][:80]]
            output = output[:at] + draw.choice(choices) + output[at + draw.choice([0, 0, 1, 5, 9999]) :]
        options = {"tools": tools, "reasoning_open": draw.random() < 0.2}
        cuts = range(draw.randint(0, 9), len(output), draw.choice([1, 3, 50]))
        try:
            assert parse(dialect, output, **options) == parse(dialect, output, cuts=cuts, **options)
        except Exception as error:
            error.add_note(f"{dialect}, {cuts}, reasoning_open={options['reasoning_open']}: {output!r}")
            raise
        inputs += 1
    print(f"{inputs} inputs, each read whole and in chunks, with no fault")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seconds", type=float, default=60)
    arguments.add_argument("--seed", type=int, default=0)
    fuzz(**vars(arguments.parse_args()))
