"""A `Runtime` inside a Ray actor."""

from __future__ import annotations

from typing import Any

import ray

from apollia_core.runtime import Runtime


def actor_runtime(**arguments: Any) -> Runtime:
    """Keeps to the CPUs that Ray gave the actor. The default, every core, would starve its neighbours."""
    assigned = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
    arguments.setdefault("threads", max(1, int(assigned.get("CPU", 1))))
    return Runtime(**arguments)
