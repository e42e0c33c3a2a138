"""Install the last commit by each route, in clean environments outside the checkout, and run an agent.

    python scripts/check_install.py PYTHON...

Name the oldest Python first. There pip installs a wheel. On each later one, the next of the other routes is
tried: uv and pip, from a git URL and a source distribution. It needs git, make, GCC and objdump.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "ibm-granite/granite-4.0-350m:Q8_0"
# The modules that hold AVX2 kernels, which are chosen at run time.
DISPATCHING = ("libllama/simd", "memory/index/codec")
PORTABLE = "from apollia_core.libllama.kernels import new_hook; print(new_hook(1).name)"
RELAY = """
import anyio, numpy
from apollia_core import TokenStream, VectorIndex
from relay import relay

stream, index, query = TokenStream(), VectorIndex(8), numpy.ones(8, "f4")
index.add([7], [query])
relay(b'See <tool_call>{"name": "recall"}</tool_call>', stream, index, query)
print(anyio.run(stream.__anext__))
"""


def run(*command: str | Path, **settings: str) -> str:
    return subprocess.check_output(command, text=True, env=os.environ | settings)


def check(claim: str, holds: object) -> None:
    print("ok    " if holds else "FAILED", claim, flush=True)
    if not holds:
        sys.exit(1)


def environment(python: str, name: str, *requirements: str | Path, **settings: str) -> Path:
    run(python, "-m", "venv", name)
    interpreter = Path(name, "bin", "python").absolute()
    install(interpreter, *requirements, **settings)
    return interpreter


def install(python: Path, *requirements: str | Path, **settings: str) -> None:
    options = ["--quiet", "--no-compile", "--find-links=llama"]
    run(python, "-m", "pip", "install", *options, *requirements, **settings)


def with_uv(uv: Path, python: str, name: str, requirement: str | Path) -> Path:
    run(uv, "venv", "--quiet", "--python", python, name)
    interpreter = Path(name, "bin", "python").absolute()
    run(uv, "pip", "install", "--quiet", "--python", interpreter, "--find-links=llama", requirement)
    return interpreter


def check_agent(python: Path, route: str, **settings: str) -> None:
    output = run(python, "source/examples/delivery.py", "B-204", "--model", MODEL, **settings)
    version = run(python, "--version").strip()
    check(f"an agent calls its tool: {route}, {version}", 'result: {"tracking_code":' in output)


def vector_functions(library: Path) -> set[str]:
    """The functions with an instruction from AVX or later, which all start with a `v`."""
    listing = run("objdump", "--disassemble", "--no-show-raw-insn", library)
    functions = re.findall(r"<(.+)>:\n((?:.+\n)*)", listing)
    return {name for name, code in functions if re.search(r":\tv", code)}


def check_instructions(wheel: Path) -> None:
    """A flag such as -march=native would spread AVX through the Cython code of every module."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("unpacked")
    libraries = list(Path("unpacked").rglob("*.so"))
    spread = [
        f"{library.name}: {name}"
        for library in libraries
        for name in vector_functions(library)
        if not any(module in library.as_posix() for module in DISPATCHING) or "pyx" in name.lower()
    ]
    check(
        f"{len(libraries)} modules use AVX only in their kernels {spread[:5] or ''}", libraries and not spread
    )


def check_wheel(python: str, wheel: Path) -> None:
    check_instructions(wheel)
    # With no compiler, nothing can be built on the way.
    interpreter = environment(python, "from-wheel", wheel, CC="false", CXX="false")
    check_agent(interpreter, "wheel")
    portable = {"APOLLIA_VECTOR_KERNELS": "portable"}
    check("the portable kernels can be chosen", run(interpreter, "-c", PORTABLE, **portable) == "portable\n")
    check_agent(interpreter, "wheel, portable kernels", **portable)
    install(interpreter, "cython", "setuptools>=77")
    run("make", "-C", "source/examples/native", f"PYTHON={interpreter}", CFLAGS="-O0 -g0")
    relayed = run(interpreter, "-c", RELAY, PYTHONPATH="source/examples/native", **portable)
    check("the Cython example builds against the wheel and runs", relayed == "See [note 7]\n")
    check("so does the C host", run("source/examples/native/host", MODEL, "Hello").startswith("0|"))


def main(oldest: str, *others: str) -> None:
    run("git", "clone", "--quiet", ROOT, "source")
    Path("llama").mkdir()
    builder = environment(oldest, "builder", "build", "uv")
    # llama.cpp takes minutes to compile, and its one wheel serves every Python.
    dependencies = tomllib.loads(Path("source/pyproject.toml").read_text())["project"]["dependencies"]
    llama = next(name for name in dependencies if name.startswith("llama-cpp-python"))
    run(builder, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir=llama", llama)
    run(builder, "-m", "build", "--quiet", "--outdir=dist", "source")
    check_wheel(oldest, wheel := next(Path("dist").glob("*.whl")))
    uv = partial(with_uv, builder.with_name("uv"))
    check_agent(uv(oldest, "uv-wheel", wheel), "uv, wheel")
    url, sdist = f"git+{Path('source').absolute().as_uri()}", next(Path("dist").glob("*.tar.gz"))
    routes = [
        ("uv, git URL", uv, url),
        ("pip, git URL", environment, url),
        ("pip, sdist", environment, sdist),
    ]
    for number in range(max(len(others), len(routes))):
        python, (route, create, source) = others[number % len(others)], routes[number % len(routes)]
        check_agent(create(python, f"route-{number}", source), route)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    pythons = [run(python, "-c", "import sys; print(sys.executable)").strip() for python in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*pythons)
