"""An HTTP server that speaks OpenAI's and Anthropic's APIs, over a `Runtime`. Needs the extra `serve`.

A request's way: `access` > `relay` (limits, and the client's connection) > a `Service` > `replies` and one of
the `formats`. The service is a runtime in this process, or replicas of one on Ray.
"""

from apollia_core.serve.app import create_app
from apollia_core.serve.settings import Settings

__all__ = ["Settings", "create_app"]
