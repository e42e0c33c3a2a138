"""The `serve` command."""

from __future__ import annotations

import logging
import re
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from apollia_core.cli.options import COUNT, FILE, model_options, one_model

_BODY_WITH_IMAGES = 32 << 20


@click.command()
@click.argument("reference", metavar="[MODEL]", required=False)
@model_options
@click.option(
    "--embedding-model", metavar="REF", help="Default: Granite's multilingual, loaded on first use."
)
@click.option("--rerank-model", metavar="REF", help="Default: an English MiniLM, loaded on first use.")
@click.option(
    "--config",
    type=FILE,
    help="A TOML file of models and backends. Its default backend answers.",
)
@click.option("--name", "names", multiple=True, help="The name under which the model is listed.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one.")
@click.option(
    "--api-key",
    envvar="APOLLIA_API_KEY",
    show_envvar=True,
    help="Prefer the variable: other users of the machine can read a command line.",
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="A name that clients reach the server by.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="A web origin whose pages may call it.")
@click.option("--max-requests", type=COUNT, help="Running or queued; more get 429. Default: 256.")
@click.option(
    "--max-body-bytes",
    type=COUNT,
    help="A larger body gets 413. Default: 8 MiB, or 32 for a model that takes images.",
)
@click.option(
    "--drain-secs",
    type=click.IntRange(min=0),
    default=25,
    show_default=True,
    help="How long requests have to finish after SIGTERM.",
)
@click.option("--quiet", is_flag=True, help="Log no line for each request.")
@click.option("--cache-tokens", type=COUNT, help="The size of the shared KV cache.")
@click.option("--gpu-layers", type=int)
@click.option("--prefix-cache-dir", type=click.Path(file_okay=False, path_type=Path))
@click.option("--dialect", help="The tool-call format, where the model's template does not show it.")
@click.option("--profile", help="The wording of prompts, where the recognised one does not suit.")
def serve(
    reference: str | None,
    model: str | None,
    embedding_model: str | None,
    rerank_model: str | None,
    config: Path | None,
    names: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    max_requests: int | None,
    max_body_bytes: int | None,
    drain_secs: int,
    quiet: bool,
    **engine: Any,
) -> None:
    """Serve a model through OpenAI's and Anthropic's HTTP APIs."""
    try:
        from apollia_core.serve.server import Server, bind
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error.name} is missing: pip install 'apollia_core[serve]'") from None
    from apollia_core.llm.config import load_config
    from apollia_core.llm.router import LOCAL
    from apollia_core.models import DEFAULT_CHAT_MODEL, resolve
    from apollia_core.runtime import Runtime
    from apollia_core.serve import Settings

    configured = load_config(config) if config else {}
    model = (
        one_model(reference, model)
        or configured.get("model")
        or (None if configured.get("backends") else DEFAULT_CHAT_MODEL)
    )
    embedding_model = embedding_model or configured.get("embedding_model")
    rerank_model = rerank_model or configured.get("rerank_model")
    limits: dict[str, Any] = {"max_requests": max_requests, "max_body_bytes": max_body_bytes}
    settings = Settings(
        model_names=names,
        api_key=api_key and api_key.strip(),  # A file of variables may end its lines with CRLF.
        allowed_hosts=(*allow_host, host) if re.fullmatch(r"[\w.-]+", host) else allow_host,
        allowed_origins=allow_origin,
        **{name: limit for name, limit in limits.items() if limit},
    )
    log = logging.getLogger("apollia_core.serve")
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    # uvicorn takes the signal while it runs, and passes it on once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), bind(host, port, settings) as listener:
        references = model, embedding_model, rerank_model
        chat_path, embedding_path, rerank_path = (ref and resolve(ref, progress=True) for ref in references)
        with Runtime(
            chat_path, embedding_model=embedding_path, rerank_model=rerank_path, config=config, **engine
        ) as runtime:
            if not runtime.llm.default_backend:
                raise ValueError(f"{config} has several backends: name one as default_backend")
            if embedding_path:
                runtime.blocking.embed_many([])  # A model that cannot load fails now, not a request.
            if rerank_path:
                runtime.blocking.rerank("", [])
            is_local = runtime.llm.default_backend == LOCAL
            settings = settings.named_after(model if is_local else None, embedding_model, rerank_model)
            if runtime.llm.takes_images() and not max_body_bytes:
                settings = replace(settings, max_body_bytes=_BODY_WITH_IMAGES)
            Server(runtime, settings, drain_secs=drain_secs, on_ready=_announce).run([listener])


def _announce(url: str) -> None:
    click.echo(f"Serving at {url}/v1", err=True)
