"""Holds a ratio of two times to its limit, with no allowance.

The two sides run in turn, in short rounds, so that drift in the machine reaches both. The verdict is that of
the median round. A ratio near its limit, or a noisy machine, costs more rounds rather than a wrong verdict.
"""

import itertools
import statistics
import time

import pytest

JUST_PAST = 1.1  # times its limit: how slow a twin makes the subject


class TooSlow(AssertionError):
    pass


def hold_ratio(measure, at_most, *, lead=10):
    """Call `measure` until the rounds on one side of the limit outnumber the others by `lead`."""
    ratios, balance = [], 0
    while abs(balance) < lead and len(ratios) <= 20 * lead:
        ratios.append(measure())
        balance += 1 if ratios[-1] <= at_most else -1
    summary = f"{statistics.median(ratios):.3f} against a limit of {at_most:.3f}, in {len(ratios)} rounds"
    print(summary)
    if balance < 0:
        raise TooSlow(summary)


def hold(subject, reference, at_most, *, clock=time.process_time, lead=10):
    """Require `subject()` to take at most that many times as long as `reference()`."""
    orders = itertools.cycle([(reference, subject), (subject, reference)])

    def ratio():
        taken = {work: seconds(work, clock) for work in next(orders)}
        return taken[subject] / taken[reference]

    hold_ratio(ratio, at_most, lead=lead)


def fails_when_slowed(subject, reference, at_most, *, clock=time.process_time, lead=10):
    """The twin of `hold`: the subject is kept busy until just past its limit, and the gate must notice."""
    latest = []

    def slowed():
        end = clock() + JUST_PAST * at_most * latest[-1]
        subject()
        spin_until(end, clock)

    with pytest.raises(TooSlow):
        hold(slowed, lambda: latest.append(seconds(reference, clock)), at_most, clock=clock, lead=lead)


def seconds(work, clock):
    start = clock()
    work()
    return clock() - start


def spin_until(end, clock):
    while clock() < end:
        pass


def repeated(count, work, *arguments):
    def run():
        for _ in range(count):
            work(*arguments)

    return run
