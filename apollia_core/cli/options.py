"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., None])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


model_options = together(
    click.option(
        "-m",
        "--model",
        metavar="REF",
        help="As MODEL: a .gguf file, a folder, owner/repo[:QUANT] or a name from `list`. "
        "Default: SmolLM3-3B.",
    ),
    click.option(
        "--projector", type=FILE, help="A vision model's mmproj file, if it is not beside the model."
    ),
    click.option("--lora", type=FILE, help="A LoRA adapter, as a GGUF file."),
    click.option("--context-length", type=COUNT, help="The most tokens in one request."),
    click.option("--threads", type=COUNT),
)


def one_model(argument: str | None, option: str | None) -> str | None:
    if argument and option:
        raise click.UsageError("Give the model once: as an argument, or with --model.")
    return argument or option
