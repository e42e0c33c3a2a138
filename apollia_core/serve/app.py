"""The ASGI application: its routes, and the check in front of them."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from apollia_core.runtime import Runtime
from apollia_core.serve.access import Access
from apollia_core.serve.access_log import AccessLog
from apollia_core.serve.bodies import Json
from apollia_core.serve.metrics import Metrics
from apollia_core.serve.parts import ApiError, document, failure
from apollia_core.serve.relay import Relay
from apollia_core.serve.service import PATHS, Endpoint, RuntimeService, Service
from apollia_core.serve.settings import Settings


def create_app(runtime: Runtime, settings: Settings | None = None) -> Starlette:
    """An ASGI application that answers with the runtime's default backend. The caller closes the runtime."""
    settings = (settings or Settings()).served_by(runtime.llm.default_backend)
    return app_for(RuntimeService(runtime, settings), settings)


def app_for(service: Service, settings: Settings) -> Starlette:
    metrics = Metrics()
    relay = Relay(service, settings, metrics)
    started = int(time.time())

    def card(name: str) -> Json:
        anthropic = {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started, UTC),
        }
        return {"id": name, "object": "model", "created": started, "owned_by": "apollia", **anthropic}

    async def models(request: Request) -> Response:
        cards = [card(settings.chat_model), card(settings.embedding_model)]
        return document({"object": "list", "data": cards}).response()

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        return document(
            card(settings.answering_as(name) if settings.names_chat_model(name) else name)
        ).response()

    async def health(request: Request) -> Response:
        return document({"status": "ok"}).response()

    async def report(request: Request) -> Response:
        return metrics.report(await service.stats()).response()

    middleware = [Middleware(_Guard, Access(settings), metrics)]
    if settings.allowed_origins:  # In front, since a browser asks its leave without the key.
        cors = Middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )
        middleware.insert(0, cors)
    middleware.insert(0, Middleware(AccessLog))
    routes = [
        *(Route(path, _Relayed(relay, endpoint), methods=["POST"]) for endpoint, path in PATHS.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", report),
    ]
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: this server has no {request.method} {request.scope['path']}"
    response = failure(ApiError(error.status_code, message)).response()
    response.headers.update(error.headers or {})
    return response


@dataclass(frozen=True, slots=True)
class _Relayed:
    relay: Relay
    endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.relay(self.endpoint, scope, receive, send)


@dataclass(frozen=True, slots=True)
class _Guard:
    app: ASGIApp
    access: Access
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            is_probe = scope["path"].removeprefix(scope.get("root_path", "")) == "/health"
            try:
                self.access.check(HTTPConnection(scope), needs_key=not is_probe)
            except ApiError as error:
                self.metrics.requests.labels("any", error.status).inc()
                app = failure(error).response()
        await app(scope, receive, send)
