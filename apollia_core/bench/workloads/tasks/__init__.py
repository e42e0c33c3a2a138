"""Sixty model-written tasks for an agent, in four domains with real state.

Each domain lists its tasks by difficulty, and they go to the two halves in turn. Tune on one half only.
A test holds a digest of the frozen tasks, so that they cannot change unnoticed.
"""

from apollia_core.bench.workloads.tasks.desk import DESK
from apollia_core.bench.workloads.tasks.files import FILES
from apollia_core.bench.workloads.tasks.meetings import MEETINGS
from apollia_core.bench.workloads.tasks.warehouse import WAREHOUSE

DOMAINS = (DESK, MEETINGS, WAREHOUSE, FILES)
_ALL = [(domain, task) for domain in DOMAINS for task in domain.tasks]
HALVES = {"tuning": _ALL[0::2], "frozen": _ALL[1::2]}
