"""An OpenAI-compatible HTTP server over a `Runtime`. Needs the extra `serve`.

A request's way: `access` > `relay` (limits, and the client's connection) > a `Service` > `chat` or
`embeddings`. The service is a runtime in this process, or replicas of one on Ray.
"""

from apollia_core.serve.app import create_app
from apollia_core.serve.settings import Settings

__all__ = ["Settings", "create_app"]
