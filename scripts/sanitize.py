"""Run Python on a copy of the project whose compiled code is built with sanitizers.

    python scripts/sanitize.py {address,thread} PYTHON_ARGUMENTS...

The copy is kept in build/, so a second run compiles only what has changed. It needs GCC, on Linux.
"""

import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Distribution

ROOT = Path(__file__).resolve().parents[1]
# Each sanitizer's flags, its library, and the packages that it builds.
SANITIZERS = {
    "address": ("-fsanitize=address,undefined -fno-sanitize-recover=all", "libasan.so", ["**"]),
    "thread": ("-fsanitize=thread", "libtsan.so", ["streaming", "toolcalls", "memory/**"]),
}
OPTIONS = {
    # The interpreter does not free everything at exit, and hnswlib pairs C++'s new[] with delete.
    "ASAN_OPTIONS": "detect_leaks=0 alloc_dealloc_mismatch=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    # A suppression matches only while the earlier access is still in the history.
    "TSAN_OPTIONS": f"halt_on_error=1 history_size=7 suppressions='{ROOT}/scripts/tsan-suppressions.txt'",
    "PYTHONMALLOC": "malloc",  # Its own allocator would hide overruns.
    "OPENBLAS_NUM_THREADS": "1",  # numpy's threads synchronise in ways that a sanitizer cannot see.
    "PYTEST_ADDOPTS": "--capture=sys",  # A report must get out before the process ends.
}


def copy_project(folder: Path) -> None:
    for stale in [*folder.rglob("*.py"), *folder.rglob("*.pyx")]:
        stale.unlink()
    for name in ("apollia_core", "csrc", "examples", "scripts", "tests"):
        built = shutil.ignore_patterns("__pycache__", "*.so", *(["*.c"] if name == "apollia_core" else []))
        shutil.copytree(ROOT / name, folder / name, ignore=built, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", folder)


def build(packages: list[str], flags: list[str]) -> None:
    extensions = cythonize([f"apollia_core/{package}/*.pyx" for package in packages], quiet=True)
    for extension in extensions:
        # Optimising instrumented code is slow, so only the hot loops get any.
        level = "-O1" if "-O3" in extension.extra_compile_args else "-O0"
        # Python's own -fwrapv would hide signed overflow.
        extension.extra_compile_args = [*extension.extra_compile_args, level, "-g1", "-fno-wrapv", *flags]
        extension.extra_link_args = flags
        extension.sources = [str(path) for pattern in extension.sources for path in Path().glob(pattern)]
        if "csrc" in extension.include_dirs:
            extension.depends += map(str, Path("csrc").rglob("*.h"))
    distribution = Distribution({"ext_modules": extensions, "packages": []})
    distribution.get_command_obj("build_ext").inplace = True
    distribution.run_command("build_ext")


def library_path(name: str) -> str:
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main(sanitizer: str, arguments: list[str]) -> int:
    flags, library, packages = SANITIZERS[sanitizer]
    folder = ROOT / "build" / f"sanitize-{sanitizer}"
    copy_project(folder)
    with chdir(folder):
        build(packages, flags.split())
    settings = {
        # Unless libstdc++ is loaded with it, a sanitizer aborts at llama.cpp's first exception.
        "LD_PRELOAD": f"{library_path(library)} {library_path('libstdc++.so')}",
        "PYTHONPATH": str(folder),
        "CFLAGS": f"-g1 {flags}",  # For what the tests compile.
    }
    return subprocess.call([sys.executable, *arguments], cwd=folder, env=os.environ | OPTIONS | settings)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in SANITIZERS:
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1], sys.argv[2:]))
