"""A `Runtime` inside a Ray actor."""

from __future__ import annotations

from typing import Any

import ray

from apollia_core.runtime import Runtime


def actor_runtime(**arguments: Any) -> Runtime:
    """Keeps to the CPUs that Ray gave the actor. The default, every core, would starve its neighbours."""
    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
    arguments.setdefault("threads", max(1, int(cpus)))
    return Runtime(**arguments)
