import json
from pathlib import Path

import pytest

from tests.toolcalls.replies import parse_every_way

CASES = [
    json.loads(line) for line in Path(__file__).with_name("parser_cases.jsonl").read_bytes().splitlines()
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['kind']}")
def test_a_case_reads_the_same_at_every_split(case):
    reply = parse_every_way(
        case["dialect"], case["input"], case["tools"], reasoning_open=case.get("reasoning_open", False)
    )
    expected = case["expect"]
    assert reply.text.split() == expected["text"].split()
    assert reply.reasoning.strip() == expected["reasoning"]
    # repr tells True from 1, and 1 from 1.0.
    assert repr(reply.calls) == repr([(call["name"], call["arguments"]) for call in expected["calls"]])
    assert len(reply.malformed) == expected["malformed"]
