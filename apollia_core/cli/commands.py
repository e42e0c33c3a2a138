"""The commands and their options."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from apollia_core.cli.escaping import printable
from apollia_core.cli.options import COUNT, FILE, model_options, one_model, together
from apollia_core.errors import ApolliaError

_agent_options = together(
    model_options,
    click.option("-s", "--system", default="You are a helpful assistant.", help="The system prompt."),
    click.option(
        "-i", "--image", "images", type=FILE, multiple=True, help="An image for the first question."
    ),
    click.option("--tools", type=FILE, multiple=True, help="A Python file; its public functions are tools."),
    click.option("--mcp", type=FILE, multiple=True, help="A JSON file with an mcpServers object."),
    click.option("--memory", type=click.Path(dir_okay=False, path_type=Path), help="A memory database."),
    click.option(
        "--session",
        type=click.Path(dir_okay=False, path_type=Path),
        help="A file that the conversation is resumed from and saved to.",
    ),
    click.option("--agent", type=FILE, help="A Python file with an @agent class, which then answers."),
    click.option("--config", type=FILE, help="A TOML file of models and backends."),
    click.option("--backend", help="The backend to use, among those of --config."),
    click.option("--think/--no-think", "thinking", default=None, help="Turn reasoning on or off."),
    click.option("--schema", metavar="JSON|FILE", help="A JSON Schema that the answer must fit."),
    click.option("--show-prompt", is_flag=True, help="Print each prompt exactly as a local model reads it."),
    click.option("--temperature", type=click.FloatRange(min=0), help="[default: the model's, else 0.3]"),
    click.option("--seed", type=int),
    click.option("--max-tokens", type=COUNT, help="The most tokens in one reply."),
    click.option("--max-steps", type=COUNT, default=15, show_default=True),
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except (ApolliaError, ValueError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="apollia_core", message="apollia-core %(version)s")
def main() -> None:
    """Tool-calling agents on local models."""


@main.command()
@click.argument("words", metavar="[MODEL] [PROMPT]", nargs=-1)
@_agent_options
def run(words: tuple[str, ...], **options: Any) -> None:
    """Answer PROMPT, together with any text that is piped in. With only a MODEL, chat.

    The answer goes to standard output, and tool calls to standard error.
    """
    from apollia_core.models.reference import looks_like_reference

    names_model = bool(words) and not options["model"] and looks_like_reference(words[0])
    if names_model:
        options["model"], words = words[0], words[1:]
    prompt = "\n\n".join(part for part in (_piped_text(), " ".join(words)) if part.strip())
    if not (prompt or (names_model and sys.stdin.isatty())):
        raise click.UsageError("Give a PROMPT, as an argument or on standard input.")
    _converse(options, prompt)


@main.command()
@click.argument("reference", metavar="[MODEL]", required=False)
@_agent_options
def chat(reference: str | None, **options: Any) -> None:
    """Talk to an agent. Ctrl-C stops a turn; Ctrl-D leaves."""
    _converse(options | {"model": one_model(reference, options["model"])}, "")


def _converse(options: dict[str, Any], prompt: str) -> None:
    from apollia_core.cli.session import Settings, open_session

    with open_session(Settings(**options)) as session:
        if prompt:
            session.answer(prompt)
        else:
            from apollia_core.cli.chatting import Chat

            Chat(session).run()


def _piped_text() -> str:
    from apollia_core.schemas.limits import MAX_PROMPT_CHARACTERS

    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        text: str = click.open_file("-", encoding="utf-8-sig").read(MAX_PROMPT_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text; give an image with --image") from None
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"standard input has more than {MAX_PROMPT_CHARACTERS:,} characters")
    return text.rstrip()
