"""The grammar leaves valid replies as the model wrote them."""

import pytest

from apollia_core.bench.report.results import Report, Settings
from apollia_core.bench.running import replies
from apollia_core.bench.suites import fidelity
from apollia_core.grammar import compiler
from apollia_core.grammar.lark import Rules

NEAR_TIES = 1  # In one question two tokens tie to within rounding, so a draft can turn the reply.


@pytest.fixture(scope="module")
def changed(tool_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replies")

    def count(monkeypatch, variant):
        key_of = replies.key_of
        monkeypatch.setattr(replies, "cache_folder", lambda: folder)
        monkeypatch.setattr(  # The free replies serve both tests.
            fidelity, "key_of", lambda model, arm, *_: key_of(model, arm, arm != fidelity.FREE and variant)
        )
        report = Report("fidelity", Settings(str(tool_model)))
        fidelity.run(report, cases=0, hard=8, extractions=4, llama_server=None)
        valid, unchanged = (
            sum(result.median for result in report.results if result.metric == metric)
            for metric in (fidelity.VALID, fidelity.UNCHANGED)
        )
        assert valid >= 6
        return valid - unchanged

    return count


def test_gate(changed, monkeypatch):
    assert changed(monkeypatch, "wide") <= NEAR_TIES


def test_gate_fails_with_one_layout_and_order_forced(changed, monkeypatch):
    monkeypatch.setattr(compiler, "Rules", lambda **_: Rules(usual=True, ordered=True))
    assert changed(monkeypatch, "narrow") > NEAR_TIES
