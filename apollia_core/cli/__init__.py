"""The command line. Commands import what they need when they run, so that `--help` is quick."""

from apollia_core.cli.commands import main

__all__ = ["main"]
