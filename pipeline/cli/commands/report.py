"""Write one HTML page about a run, finished or not. It holds no script and loads nothing else."""

from __future__ import annotations

import argparse

from pipeline.cli.failures import UsageError
from pipeline.cli.messages import show
from pipeline.cli.page.sections import page
from pipeline.engine.stats.status import read_status
from pipeline.storage.paths import local_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder")
    parser.add_argument("-o", "--output", metavar="FILE", help="the default is DIR/report.html")


def execute(arguments: argparse.Namespace) -> int:
    folder = local_path(arguments.folder, "a run folder")
    if (status := read_status(folder)) is None:
        raise UsageError(f'no run has started in "{folder}"')
    path = local_path(arguments.output, "the report") if arguments.output else folder / "report.html"
    text = page(folder, status)
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f'"{path}" cannot be written: {error.strerror}; give another --output') from None
    show(str(path))
    return 0
