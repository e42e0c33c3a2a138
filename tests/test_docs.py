"""Every Python block in the README and docs runs as a script of its own."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNER = """
import ast, asyncio, sys
code = compile(open(sys.argv[1]).read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if coroutine := eval(code, globals()):
    asyncio.run(coroutine)
"""
BLOCKS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
}


@pytest.mark.parametrize("name", BLOCKS)
def test_example_runs(name, tmp_path):
    (tmp_path / "example.py").write_text(BLOCKS[name])
    command = [sys.executable, "-c", RUNNER, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if section else [""]
        assert section in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings], file


def test_tables_of_figures_match_the_saved_results():
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    with_tables = runpy.run_path(ROOT / "scripts/results.py")["with_tables"]
    assert with_tables(page) == page == with_tables(page.replace("| apollia, http |", "| edited |"))
    assert "| apollia, http |" in page
