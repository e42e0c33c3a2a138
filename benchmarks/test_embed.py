from functools import partial

import anyio
import pytest

from apollia_core import Runtime
from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.suites import embed
from apollia_core.bench.workloads.vectors import glosses
from apollia_core.libllama import kernels
from benchmarks.timing import TooSlow, fails_when_slowed, hold

DEFAULTS, TUNED = ({}, 2.5), (embed.TUNED, 1.5)


def race(judge, options, times):
    texts = glosses(48)
    with Runtime(embedding_model=embed.MODEL, threads=1) as runtime, embed.llama(1, **options) as peer:
        ours = partial(anyio.run, runtime.llm.embed_many, texts)
        ours()  # Loads the model.
        judge(ours, partial(peer, texts), at_most=1 / times, lead=5)


@pytest.mark.parametrize("peer", [DEFAULTS, TUNED], ids=["2.5x its defaults", "1.5x tuned"])
def test_embed_many_is_faster_than_llama_cpp_python(peer):
    race(hold, *peer)


def test_the_first_fails_when_slowed():
    """On some CPUs our batching comes close to this limit with no kernels at all."""
    race(fails_when_slowed, *DEFAULTS)


def test_the_second_fails_without_our_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "install", lambda *_: kernels.SWITCHED_OFF)
    with pytest.raises(TooSlow):
        race(hold, *TUNED)


def test_the_vectors_are_those_of_llama_cpp_python():
    embed.run(report := Report("embed", Settings(quick=True, repeats=1)), ["minilm"])
    assert report.find(embed.CASE, OURS, embed.COSINE_LOSS).median <= 1 - 0.998
