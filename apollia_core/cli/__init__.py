"""The command line. Commands import what they need when they run, so that `--help` is quick."""

from apollia_core.cli.commands import main
from apollia_core.cli.models import list_models, pull, rm, show
from apollia_core.cli.serve import serve

for command in (serve, pull, list_models, show, rm):
    main.add_command(command)

__all__ = ["main"]
