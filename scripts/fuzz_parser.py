"""Fuzz the call parser under AddressSanitizer and UndefinedBehaviorSanitizer.

    python scripts/fuzz_parser.py [--seconds 60] [--seed 0]

A sanitized copy of the parser is built in a temporary folder, so the checkout's own build is left alone.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def build_and_fuzz() -> int:
    compiler = os.environ.get("CC", "gcc")
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "apollia_core")
        built = shutil.ignore_patterns("*.so", "*.c", "__pycache__")
        shutil.copytree(ROOT / "apollia_core" / "toolcalls", package / "toolcalls", ignore=built)
        shutil.copy(ROOT / "apollia_core" / "types.py", package)
        (package / "__init__.py").touch()
        flags = {"CC": compiler, "CFLAGS": f"-O1 -g1 {SANITIZERS}", "LDFLAGS": SANITIZERS}
        build = [sys.executable, "-m", "Cython.Build.Cythonize", "-q", "-i", "apollia_core/toolcalls/*.pyx"]
        subprocess.run(build, cwd=folder, env=os.environ | flags, check=True)
        sanitized = {
            "LD_PRELOAD": runtime,
            "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter does not free everything at exit.
            "PYTHONMALLOC": "malloc",  # Its own allocator would hide overruns.
            "PYTHONPATH": os.pathsep.join([folder, str(ROOT)]),
        }
        return subprocess.call(
            [sys.executable, __file__, "--built", *sys.argv[1:]], env=os.environ | sanitized
        )


def fuzz(seconds: float, seed: int) -> None:
    from apollia_core.toolcalls import DIALECTS, parser
    from apollia_core.toolcalls.writing import write_calls
    from tests.toolcalls.replies import parse
    from tests.toolcalls.strategies import EXAMPLE, fragments, tool_for
    from tests.toolcalls.test_cases import CASES

    if b"__asan_report" not in Path(parser.__file__).read_bytes():
        raise SystemExit(f"{parser.__file__} was not built with the sanitizers")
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
    arguments.add_argument("--built", action="store_true", help=argparse.SUPPRESS)
    given = arguments.parse_args()
    sys.exit(fuzz(given.seconds, given.seed) if given.built else build_and_fuzz())
