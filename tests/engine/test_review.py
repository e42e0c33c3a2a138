import json

import pytest

from apollia_core.engine.review import Review
from apollia_core.types import Request, ToolSpec

OPENING, ENOUGH = "<tool_call>[", 8
PLAIN = {"properties": {key: {} for key in ("to", "seat", "meal", "bags")}, "required": ["to"]}


def written(*calls):
    listed = json.dumps([{"name": "book", "arguments": arguments} for arguments in calls], ensure_ascii=False)
    return f"<tool_call>{listed}</tool_call>"


def review(text, conviction, doubts, schema=PLAIN):
    """`doubts` is by the text at which a token starts."""
    request = Request(
        [{"role": "user", "content": "Fly me to NÎMES, aisle."}], [ToolSpec("book", "", schema)]
    )
    judge = Review(request, OPENING, ENOUGH)
    placed = {text.index(start): doubt for start, doubt in doubts.items() if start in text}
    return None if judge.withdraws(text, conviction, placed) else judge.without_guesses(text, placed)


def test_an_invented_value_weighs_more_than_one_that_the_user_gave():
    stated, invented = written({"to": "Nîmes"}), written({"to": "Oslo"})
    assert review(stated, ENOUGH + 2, {"Nîmes": 1}) == stated
    assert review(invented, ENOUGH + 2, {"Oslo": 1}) is None
    assert review(stated, ENOUGH, {"Nîmes": 1}) is None


def test_a_sure_call_and_free_text_stand_after_any_hesitation():
    sure, prose = written({"to": "Oslo"}), written({"to": "somewhere warm by the sea"})
    assert review(sure, 0, {"Oslo": 0.5}) == sure
    assert review(prose, 0, {"warm": 9}) == prose


def test_the_first_call_decides_for_all():
    text = written({"to": "Nîmes"}, {"to": "Oslo"}, {"to": "Rome"})
    assert review(text, ENOUGH, {"Oslo": 1}) == text
    assert review(text, ENOUGH, {"Nîmes": 1}) is None


@pytest.mark.parametrize(
    ("arguments", "doubts", "left_out"),
    [
        ({"to": "Nîmes", "seat": "window"}, {"window": 0.4}, ["seat"]),
        ({"to": "Nîmes", "seat": "window", "meal": "fish"}, {"window": 0.4}, ["seat", "meal"]),
        ({"seat": "window", "to": "Oslo", "bags": 2}, {"window": 0.4}, ["seat"]),
        ({"to": "Nîmes", "seat": "window"}, {"window": 0.2, '"}}': 2}, []),
        ({"to": "Nîmes", "seat": "Aisle"}, {"Aisle": 2}, []),
        ({"to": "Nîmes", "meal": "anything with no nuts"}, {"nuts": 2}, []),
        ({"to": "Oslo", "bags": 2}, {"Oslo": 2, "2": 2}, []),
    ],
)
def test_only_optional_strings_that_are_invented_and_unsure_are_left_out(arguments, doubts, left_out):
    kept = {key: value for key, value in arguments.items() if key not in left_out}
    assert review(written(arguments), 99, doubts) == written(kept)


def test_nothing_is_left_out_where_the_schema_may_need_it():
    text = written({"to": "Nîmes", "seat": "window"})
    assert review(text, 99, {"window": 2}, PLAIN | {"minProperties": 2}) == text


def test_a_reply_is_unchanged_wherever_it_is_cut():
    text = written({"to": 'a "}}, {"name": "book", "arguments": {', "bags": [{"x": {}}, 1e300]}, {})
    for end in range(len(text) + 1):
        assert review(text[:end], 0, {}) == text[:end]


def test_a_value_too_deep_to_read_is_left_to_the_parser():
    text = written({"to": "Oslo", "bags": 0}).replace("0", "[" * 100_000 + "]" * 100_000)
    assert review(text, 0, {}) == text


def test_no_beginning_of_a_call_that_stands_is_withdrawn():
    text = written({"bags": [1, 2], "to": "somewhere warm by the sea", "seat": "aisle"}, {"to": "Oslo"})
    doubts = {"1": 0.5, "somewhere": 9, "Oslo": 9}
    assert all(review(text[:end], ENOUGH, doubts) is not None for end in range(len(text) + 1))
