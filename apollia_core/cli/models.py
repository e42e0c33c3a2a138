"""The commands that fetch, list, describe and remove models."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

import click

from apollia_core.cli.escaping import printable


@click.command()
@click.argument("ref", required=False)
def pull(ref: str | None) -> None:
    """Download and convert the model REF, and print its GGUF file's path."""
    from apollia_core.models import DEFAULT_CHAT_MODEL, resolve

    click.echo(resolve(ref or DEFAULT_CHAT_MODEL, progress=True))


@click.command("list")
def list_models() -> None:
    """List the models on this machine, those of Ollama and LM Studio too."""
    from apollia_core.models.inventory import models_here, size_of

    rows = [(held.name, _size(size_of(held.path)), held.holder) for held in models_here()]
    _print_table([("NAME", "SIZE", "FROM"), *rows])


@click.command()
@click.argument("ref")
def show(ref: str) -> None:
    """Describe the model REF."""
    from apollia_core.engine.sampling import SamplingDefaults
    from apollia_core.libllama import kernels
    from apollia_core.libllama.model import Model
    from apollia_core.libllama.trial import try_loading
    from apollia_core.libllama.vocabulary import Vocabulary
    from apollia_core.models.inventory import size_of
    from apollia_core.models.reference import projector_of, resolve
    from apollia_core.prompting.builder import PromptBuilder

    try_loading(path := resolve(ref, progress=True))
    with closing(Model(path, gpu_layers=0, sizes_only=True)) as model:
        architecture = model.metadata("general.architecture")
        rows = [
            ("file", str(path)),
            ("size", _size(size_of(path))),
            ("architecture", f"{architecture}, {model.parameters / 1e6:,.0f} million parameters"),
            ("context", f"{model.trained_context:,} tokens"),
        ]
        if model.metadata(f"{architecture}.attention.causal") == "false":
            rows.append(("dimensions", str(model.embedding_size)))
        else:
            rows += [
                ("dialect", PromptBuilder(model, Vocabulary(model), model.trained_context).tool_format),
                ("sampling", str(SamplingDefaults(model))),
                ("projector", str(projector_of(path) or "none, so it reads text only")),
            ]
    _print_table([*rows, ("kernels", kernels.coverage(path))])


@click.command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
def rm(refs: tuple[str, ...]) -> None:
    """Delete models that were downloaded or converted. With no :QUANT, all of a repository's go.

    The safetensors that a model was converted from stay in Hugging Face's cache: see `hf cache rm`.
    """
    from apollia_core.models.inventory import remove

    for ref in refs:
        click.echo(f"Deleted {printable(ref)}, which freed {_size(remove(ref))}.")


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
