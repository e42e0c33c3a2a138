import pytest

from apollia_core.bench import scoring
from apollia_core.bench.report.results import OURS, Report, Settings
from apollia_core.bench.running import replies
from apollia_core.bench.suites import accuracy
from apollia_core.bench.workloads import bfcl
from apollia_core.bench.workloads.bfcl_rules import is_right

BOOK = {
    "name": "hotel.book",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "nights": {"type": "integer"},
            "budget": {"type": "number"},
            "guests": {"type": "array", "items": {"type": "string"}},
            "room": {"type": "object"},
        },
        "required": ["city"],
    },
}
ACCEPTED = {
    "city": ["New York, NY", "NYC"],
    "nights": [1],
    "budget": [90.0, ""],
    "guests": [["Ann", "Bo"], ""],
    "room": [{"bed": ["king"], "view": ["sea", ""]}, ""],
}
RIGHT = {"city": "NYC", "nights": 1}


def case(*answers):
    return bfcl.Case("id", "parallel", [], [BOOK], [{"hotel.book": answer} for answer in answers])


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, True),
        ({"city": "new york ny"}, True),
        ({"city": "York"}, False),
        ({"nights": 1.0}, False),
        ({"nights": True}, False),
        ({"nights": "1"}, False),
        ({"budget": 90}, True),
        ({"budget": 91}, False),
        ({"guests": ["ann", "BO"]}, True),
        ({"guests": ["Bo", "Ann"]}, False),
        ({"room": {"bed": "King"}}, True),
        ({"room": {"view": "sea"}}, False),
        ({"pets": 0}, False),
    ],
)
def test_arguments_are_matched_by_bfcls_rules(change, verdict):
    assert is_right(case(ACCEPTED), [("hotel.book", RIGHT | change)]) is verdict


def test_calls_match_in_any_order_but_none_may_be_missing_or_extra():
    both = case(ACCEPTED, ACCEPTED | {"nights": [2]})
    one, two = ("hotel.book", RIGHT), ("hotel.book", RIGHT | {"nights": 2})
    assert is_right(both, [two, one])
    assert not any(is_right(both, calls) for calls in ([one], [one, one], [one, two, two]))
    assert not is_right(case(ACCEPTED), [("hotel.book", {"city": "NYC"})])
    assert is_right(case(), []) and not is_right(case(), [one])


def test_broken_and_unfitting_calls_count_against_the_schema_share():
    texts = [
        '<tool_call>[{"name": "hotel.book", "arguments": {"city": "NYC", "nights": 1}}]</tool_call>',
        '<tool_call>[{"name": "hotel.book", "arguments": {"city": 5}}]</tool_call>',
        '<tool_call>[{"name": "hotel.cancel", "arguments": {}}]</tool_call>',
        '<tool_call>[{"name": }]</tool_call>',
        "I cannot help.",
    ]
    sample = scoring.score([case(ACCEPTED)] * 5, [accuracy.read_as_card(t, cut_off=False) for t in texts])
    assert (sample[scoring.ACCURACY], sample[scoring.CALLS], sample[scoring.FITTING]) == (20, 4, 25)


def test_tuning_cases_lie_outside_the_sample():
    sample, tuning = bfcl.sample(), bfcl.tuning_cases(10_000)
    assert len(sample) == 150
    assert {case.category for case in sample} == set(bfcl.CATEGORIES)
    assert tuning and not {case.id for case in sample} & {case.id for case in tuning}


def test_a_second_run_reuses_the_replies_of_the_first(chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(replies, "MAX_TOKENS", 4)
    first, second = (Report("accuracy", Settings(model=str(chat_model))) for _ in range(2))
    accuracy.run(first, ["ours"], cases=1, tuning=True, in_flight=1)
    monkeypatch.setattr(accuracy, "Runtime", lambda *_, **__: None)
    accuracy.run(second, ["ours"], cases=1, tuning=True, in_flight=1)
    assert second.results == first.results
    assert second.results[0].system == OURS
