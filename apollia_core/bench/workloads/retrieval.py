"""Texts, and for some of them a query that its authors wrote: WordNet's examples, and manuals' summaries."""

from __future__ import annotations

import gzip
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from apollia_core.bench.workloads.vectors import wordnet_lines

_DESCRIPTION_CHARACTERS = 400
_ESCAPE = re.compile(r"\\f(?:\[\w*\]|\(..|.)|\\\*?(?:\[\w+\]|\(..)|\\[&%:|^ce]")
_FONT_MACRO = re.compile(r"^\.(?:[BI]|[BIR]{2}) ", re.M)


class Labelled(NamedTuple):
    texts: list[str]
    queries: list[str]  # Each is for the text in the same place. Further texts have none.
    language: str  # Of the texts.


def wordnet(count: int, queries: int) -> Labelled:
    """A fixed sample of the senses that have an example."""
    examples = {}
    for line in wordnet_lines():
        fields, _, gloss = line.partition(" | ")
        if example := re.search(r'; "([^"]+)"', gloss):
            _, _, _, size, *rest = fields.split()
            words = [word.partition("(")[0].replace("_", " ") for word in rest[: 2 * int(size, 16) : 2]]
            examples[f"{', '.join(words)}: {gloss[: example.start()]}"] = example[1]
    ordered = sorted(examples)
    texts = [ordered[i] for i in np.random.default_rng(0).permutation(len(ordered))[:count]]
    return Labelled(texts, [examples[text] for text in texts[:queries]], "english")


def manuals(folder: Path) -> dict[str, Labelled]:
    """The pages that are there in both languages, and whose summary and description no other has."""
    pages = []
    for french in sorted(folder.glob("fr/man[2-7]/*.gz")):
        english = folder / french.relative_to(folder / "fr")
        if english.is_file() and not french.is_symlink():
            page = (*_read(english), *_read(french))
            pages += [page] * all(page)
    counts = Counter(part for page in pages for part in set(page))
    pages = [page for page in pages if all(counts[part] == 1 for part in page)]
    if len(pages) < 100:
        raise FileNotFoundError(
            f"{folder} lacks Debian's manpages, manpages-dev, manpages-fr and manpages-fr-dev"
        )
    shuffled = [pages[i] for i in np.random.default_rng(0).permutation(len(pages))]
    asked, written, asked_in_french, written_in_french = map(list, zip(*shuffled, strict=True))
    return {
        "English manuals": Labelled(written, asked, "english"),
        "French manuals": Labelled(written_in_french, asked_in_french, "french"),
        "English manuals, French queries": Labelled(written, asked_in_french, "english"),
    }


def _read(path: Path) -> tuple[str, str]:
    """A page's summary, and the start of its description."""
    source = gzip.decompress(path.read_bytes()).decode(errors="replace")
    if "Linux" not in "".join(re.findall(r"^\.TH .*", source, re.M)):  # Not one of the Linux man-pages.
        return "", ""
    parts = re.split(r'^\.SH "?(.*?)"?\n', source, flags=re.M)
    sections = {name: _plain(text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}
    summary = (sections.get("NAME") or sections.get("NOM", "")).partition(" - ")[2]
    return summary, sections.get("DESCRIPTION", "")[:_DESCRIPTION_CHARACTERS].rpartition(" ")[0]


def _plain(roff: str) -> str:
    lines = [line for line in _FONT_MACRO.sub("", roff).splitlines() if not line.startswith((".", "'"))]
    return " ".join(_ESCAPE.sub("", " ".join(lines)).replace("\\-", "-").replace("\\", "").split())
