"""Ray Serve and Ray Data. Needs the extra `ray`, on every node."""

from apollia_core.serve.ray.batches import Complete, Embed
from apollia_core.serve.ray.deployment import build_app

__all__ = ["Complete", "Embed", "build_app"]
