"""Measures the figures of docs/performance.md, and writes its tables and chart from them.

    python scripts/results.py measure [NAME...]   # saves docs/results/NAME.json; by default all of them
    python scripts/results.py write

In the page, a comment such as `<!-- grid fleet columns=metric metric='cold|warm' -->` stands before each
table. `case=`, `system=` and `metric=` are patterns that choose the results.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from apollia_core.bench.report import record
from apollia_core.bench.report.results import OURS, figure

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
GRANITE = "--model ibm-granite/granite-4.0-350m:Q8_0"
SMOLLM3 = "--model HuggingFaceTB/SmolLM3-3B:Q4_K_M"
ONCE = "--repeats 1"
FORMATS = "Q8_0 Q5_0 Q4_K_M Q4_0 IQ4_NL IQ4_XS MXFP4 Q3_K_M Q2_K BF16 F16"

RUNS = {
    "fleet": f"fleet {GRANITE} --in-flight 8 --abandon --system 'llama-server*' --without-kernels",
    "interfaces": f"fleet {GRANITE} --interface blocking --interface http --interface responses "
    "--interface messages --repeats 7",
    "agents": f"agents {GRANITE} {ONCE} --system 'llama-server -np 8 -fa off -ctk q8_0 ngram-mod:6:3' "
    "--system 'llama-server -np 2 -fa off -ctk q8_0 -cram 0 pinned ngram-mod:6:3'",
    "decode": f"decode {GRANITE} {ONCE} --depth 4096 --system 'llama-server -np 1 -fa off -ctk q8_0' "
    "--server-flags '-np 1 -fa on'",
    "gpu": f"gpu {GRANITE} {ONCE}",
    "restart": f"restart {GRANITE}",
    "images": "images --peers --agreement",
    "image-replies": "images --peers --agreement --untimed "
    "--vision-model HuggingFaceTB/SmolVLM-256M-Instruct:F16",
    "kernels": f"kernels {GRANITE} {ONCE} --peers --work prompt --work stream "
    + " ".join(f"--format {name}" for name in FORMATS.split()),
    "experts": f"kernels {GRANITE} {ONCE} --peers --mixture Q4_K --mixture MXFP4 --work prompt --work eight",
    "kernels-3b": f"kernels {SMOLLM3} {ONCE} --peers --format given",
    "fidelity": f"fidelity {GRANITE} --peers",
    "extraction": f"extraction {GRANITE}",
    "accuracy": f"accuracy {GRANITE} --arm ours --arm plain",
    "tasks": f"tasks {GRANITE} {ONCE} --half frozen --server-flags '-np 1 -fa off -ctk q8_0 ngram-mod:6:3' "
    "--server-flags '-np 1 -fa on ngram-mod:6:3'",
    "tasks-3b": f"tasks {SMOLLM3} {ONCE} --half frozen --thinking false --max-tokens 256",
    "neighbours": f"neighbours {GRANITE} --seconds 3 --peers",
    "width": f"width {GRANITE} {ONCE}",
    "stream": "stream",
    "parser": "parser --peers",
    "loop": f"loop {ONCE} --peers",
    "backends": "backends",
    "index": f"index {ONCE} --peers",
    "index-768": f"index {ONCE} --part granite --size 30000 --against symphonyqg-8 --against symphonyqg-32",
    "retrieval": "retrieval --peers",
    "embed": f"embed {ONCE} --part granite --peers --texts 900",
    "memory": f"memory {ONCE} --peers --size 100000 --vectors synthetic",
}
_TABLE = re.compile(r"^(<!-- (grid|versus) (.*) -->)\n(?:`.*`\n\n(?:\|.*\n)*)?", re.MULTILINE)


def measure(name):
    file = DOCS / "results" / f"{name}.json"
    command = [sys.executable, "-m", "apollia_core.bench", *shlex.split(RUNS[name]), "--json", file]
    subprocess.run(command, check=True)
    file.write_text(json.dumps(json.loads(file.read_text()), ensure_ascii=False) + "\n", "utf-8")


def load(name):
    return record.load(DOCS / "results" / f"{name}.json")[0]


def axes(result):
    metric = ", ".join(filter(None, [result.metric.name, result.metric.unit]))
    return {"case": result.case, "system": result.system, "metric": metric}


def chosen(report, patterns):
    results = [r for r in report.results if all(re.match(patterns[a], axes(r)[a]) for a in patterns)]
    if not results:
        raise LookupError(f"{report.suite} has no result for {patterns}")
    return results


def labels(results, names):
    """Each result's values on these axes, less those that all of them share."""
    names = [name for name in names if len({axes(result)[name] for result in results}) > 1] or names[:1]
    return [": ".join(axes(result)[name] for name in names) for result in results]


def grid(report, columns, **patterns):
    results = chosen(report, patterns)
    rows = labels(results, [name for name in ("system", "case", "metric") if name != columns])
    cells = {(row, axes(r)[columns]): figure(r.median) for row, r in zip(rows, results, strict=True)}
    headings = list(dict.fromkeys(column for _, column in cells))
    metrics = {axes(result)["metric"] for result in results}
    corner = min(metrics) if len(metrics) == 1 and columns != "metric" else ""
    body = [[row, *(cells.get((row, column), "") for column in headings)] for row in dict.fromkeys(rows)]
    return [[corner, *headings], *body]


def versus(report, **patterns):
    """Ours beside the best other system."""
    results = [r for r in chosen(report, patterns) if r.system == OURS and report.best_peer(r.case, r.metric)]
    table = [["", "Ours", "The best other", "Times as good"]]
    for label, result in zip(labels(results, ["case", "metric"]), results, strict=True):
        peer, unit = report.best_peer(result.case, result.metric), result.metric.unit
        ratio = result.metric.advantage(result.median, peer.median)
        other = f"{figure(peer.median)}, {peer.system}"
        table.append(
            [label.replace(f", {unit}", ""), f"{figure(result.median)} {unit}", other, f"{ratio:.2f}"]
        )
    return table


def with_tables(page):
    def written(match):
        name, *settings = shlex.split(match[3])
        build = grid if match[2] == "grid" else versus
        headings, *rows = build(load(name), **dict(setting.split("=", 1) for setting in settings))
        lines = [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]
        return "\n".join([match[1], f"`{RUNS[name]}`", "", *lines, ""])

    return _TABLE.sub(written, page)


def write():
    from apollia_core.bench.report.plot import plot

    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
    plot(DOCS / "fleet.png", [load("fleet")])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", *names] if set(names) <= RUNS.keys():
            for name in names or RUNS:
                measure(name)
        case ["write"]:
            write()
        case _:
            sys.exit(f"{__doc__}\nThe names: {' '.join(RUNS)}")
