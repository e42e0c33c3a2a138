"""The server as a Ray Serve application.

Ray's router sees the arguments of a call but not the body of an HTTP request. So one deployment runs the
HTTP application, and passes each request, with the start of its prompt, to another that runs the engines.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import to_json
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.applications import Starlette

from apollia_core.llm.router import LOCAL
from apollia_core.serve.app import app_for
from apollia_core.serve.bodies import parameters
from apollia_core.serve.parts import ApiError, Part, failure
from apollia_core.serve.ray.actors import actor_runtime
from apollia_core.serve.service import Endpoint, RuntimeService
from apollia_core.serve.settings import Reference, Settings
from apollia_core.types import Stats

_PREFIX_ROUTER = {
    # Its public alias, in ray.serve.llm, cannot be imported without vLLM or SGLang.
    "request_router_class": (
        "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
    ),
    # Load decides once the busiest replica has 8 requests more than the idlest.
    "request_router_kwargs": {"imbalanced_threshold": 8, "do_eviction": True},
}
_ROUTED_BYTES = 16_384
_STATS_TIMEOUT_SECS = 5


def build_app(
    model: Reference,
    settings: Settings | None = None,
    *,
    deployment: Mapping[str, Any] | None = None,
    **runtime: Any,
) -> serve.Application:
    """An application for `serve.run`.

    `deployment` holds Ray's options for the engines, such as `num_replicas` and `ray_actor_options`.
    The other keywords are those of `Runtime`.
    """
    encoders = runtime.get("embedding_model"), runtime.get("rerank_model")
    settings = (settings or Settings()).named_after(model, *encoders).served_by(LOCAL)
    options: dict[str, Any] = {
        "request_router_config": _PREFIX_ROUTER,
        "max_ongoing_requests": settings.max_requests,
    }
    engine = serve.deployment(Engine).options(**options | dict(deployment or {}))
    # Ray lets more through than the application takes, which refuses the rest in OpenAI's shape.
    front = serve.deployment(serve.ingress()(Front)).options(
        max_ongoing_requests=2 * settings.max_requests + 8, ray_actor_options={"num_cpus": 0}
    )
    engines = engine.bind(replace(settings, api_key=None), {"model": model, **runtime})
    application: serve.Application = front.bind(engines, settings)
    return application


@dataclass(frozen=True, slots=True)
class Routed:
    endpoint: Endpoint
    body: bytes
    prompt: str  # Ray's router looks for this name.


def _prompt_of(body: bytes) -> str:
    """Text that two requests share about as far as their prompts do."""
    try:
        given = parameters(body)
    except ApiError:
        return ""  # Any replica will refuse it.
    start = [given.get(name) for name in ("tools", "system", "instructions", "prompt")]
    messages = given.get("messages") or given.get("input")
    if not (isinstance(messages, list) or any(start)):
        return ""
    contents = (
        [m.get("content") for m in messages if isinstance(m, dict)]
        if isinstance(messages, list)
        else messages
    )
    return to_json([*filter(None, start), contents])[:_ROUTED_BYTES].decode(errors="ignore")


class Engine:
    def __init__(self, settings: Settings, arguments: Mapping[str, Any]) -> None:
        self._runtime = actor_runtime(**arguments).__enter__()
        self._service = RuntimeService(self._runtime, settings)

    async def answer(self, request: Routed) -> AsyncGenerator[Part, None]:
        async with aclosing(self._service.answer(request.endpoint, request.body)) as parts:
            async for part in parts:
                yield part

    async def stats(self) -> tuple[str, Stats]:
        return serve.get_replica_context().replica_id.unique_id, self._runtime.stats()

    def __del__(self) -> None:  # Ray calls it once a replica has drained.
        if hasattr(self, "_runtime"):
            self._runtime.close()


class Front:
    def __init__(self, engines: DeploymentHandle[Any], settings: Settings) -> None:
        self._application = app_for(_Replicas(engines), settings)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._application


class _Replicas:
    def __init__(self, engines: DeploymentHandle[Any]) -> None:
        self._engines = engines
        self._answer = engines.options(method_name="answer", stream=True)

    async def answer(self, endpoint: Endpoint, body: bytes) -> AsyncGenerator[Part, None]:
        parts = self._answer.remote(Routed(endpoint, body, _prompt_of(body)))
        assert isinstance(parts, DeploymentResponseGenerator)
        try:
            async for part in parts:
                yield part
        except (RayError, RayServeException) as error:
            yield failure(ApiError(503, f"a replica could not answer ({type(error).__name__}): try again"))
        finally:
            parts.cancel()  # type: ignore[no-untyped-call]

    async def stats(self) -> Mapping[str, Stats]:
        try:
            asked = self._engines.broadcast("stats")
            answers = await asked.results_async(timeout_s=_STATS_TIMEOUT_SECS, return_exceptions=True)
        except (TimeoutError, RayServeException):  # The front's own figures matter most with no engine up.
            return {}
        return dict(answer for answer in answers if not isinstance(answer, BaseException))
