"""The `pipectl` command."""

from pipeline.cli.program import main

__all__ = ["main"]
