"""Judges replies to cases that expect calls."""

from __future__ import annotations

from collections.abc import Sequence

import jsonschema  # Not the validator that we ship, so that it can catch that one's mistakes.

from apollia_core.bench.report.results import Metric, Sample
from apollia_core.bench.running.replies import Reply
from apollia_core.bench.workloads import bfcl
from apollia_core.bench.workloads.bfcl_rules import Call, is_right

ACCURACY = Metric("accuracy", "%", "higher")
FITTING = Metric("finished calls that fit their schema", "%")
CALLS = Metric("finished calls")
CUT_OFF = Metric("replies cut off")


def score(cases: Sequence[bfcl.Case], replies: Sequence[Reply]) -> Sample:
    pairs = list(zip(cases, replies, strict=True))

    def accuracy(categories: Sequence[str]) -> float:
        right = [is_right(case, reply["calls"]) for case, reply in pairs if case.category in categories]
        return 100 * sum(right) / len(right)

    sample = {ACCURACY: accuracy(bfcl.CATEGORIES)}
    for category in sorted({case.category for case in cases}):
        sample[Metric(category, "%")] = accuracy([category])
    finished = sum(len(reply["calls"]) + reply["broken_calls"] for reply in replies)
    if finished:
        fitting = sum(fits(case, call) for case, reply in pairs for call in reply["calls"])
        sample[FITTING] = 100 * fitting / finished
    return sample | {CALLS: finished, CUT_OFF: sum(reply["cut_off"] for reply in replies)}


def fits(case: bfcl.Case, call: Call) -> bool:
    name, arguments = call
    schemas = [tool["parameters"] for tool in case.tools if tool["name"] == name]
    return any(jsonschema.Draft202012Validator(schema).is_valid(arguments) for schema in schemas)
