"""The command line. Commands import what they need when they run, so that `--help` is quick."""

from apollia_core.cli.commands import main
from apollia_core.cli.serve import serve

main.add_command(serve)

__all__ = ["main"]
