"""The commands and their options."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from apollia_core.cli.escaping import printable
from apollia_core.errors import ApolliaError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
_AGENT_OPTIONS = [
    click.option(
        "-m",
        "--model",
        metavar="REF",
        help="A .gguf file, a folder of safetensors or owner/repo[:QUANT]. Default: SmolLM3-3B.",
    ),
    click.option("-s", "--system", default="You are a helpful assistant.", help="The system prompt."),
    click.option("--tools", type=_FILE, multiple=True, help="A Python file; its public functions are tools."),
    click.option("--mcp", type=_FILE, multiple=True, help="A JSON file with an mcpServers object."),
    click.option("--memory", type=click.Path(dir_okay=False, path_type=Path), help="A memory database."),
    click.option("--agent", type=_FILE, help="A Python file with an @agent class, which then answers."),
    click.option("--config", type=_FILE, help="A TOML file of models and backends."),
    click.option("--backend", help="The backend to use, among those of --config."),
    click.option("--temperature", type=click.FloatRange(min=0), help="[default: the model's, else 0.3]"),
    click.option("--seed", type=int),
    click.option("--max-tokens", type=_COUNT, help="The most tokens in one reply."),
    click.option("--max-steps", type=_COUNT, default=15, show_default=True),
    click.option("--context-length", type=_COUNT, help="The most tokens in one request."),
    click.option("--threads", type=_COUNT),
]


def _agent_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_AGENT_OPTIONS):
        command = option(command)
    return command


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except (ApolliaError, ValueError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Tool-calling agents on local models."""


@main.command()
@click.argument("prompt", required=False)
@_agent_options
def run(prompt: str | None, **options: Any) -> None:
    """Answer one PROMPT, or standard input.

    The answer goes to standard output, and tool calls to standard error.
    """
    from apollia_core.schemas.limits import MAX_PROMPT_CHARACTERS

    if prompt is None and not sys.stdin.isatty():
        prompt = click.open_file("-", encoding="utf-8-sig").read(MAX_PROMPT_CHARACTERS + 1)
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"standard input has more than {MAX_PROMPT_CHARACTERS:,} characters")
    if not prompt or prompt.isspace():
        raise click.UsageError("Give a PROMPT, as an argument or on standard input.")
    from apollia_core.cli.session import Settings, open_session

    with open_session(Settings(**options)) as session:
        session.answer(prompt)


@main.command()
@_agent_options
def chat(**options: Any) -> None:
    """Talk to an agent. Ctrl-C stops a turn; Ctrl-D leaves."""
    from apollia_core.cli.session import Settings, open_session

    with open_session(Settings(**options)) as session:
        session.chat()


@main.command()
@click.argument("ref", required=False)
def pull(ref: str | None) -> None:
    """Download and convert the model REF, and print its GGUF file's path."""
    from apollia_core.models import DEFAULT_CHAT_MODEL, resolve

    click.echo(resolve(ref or DEFAULT_CHAT_MODEL, progress=True))
