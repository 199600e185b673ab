"""Show a run's traced tensors: as a table, and below the lines of source that made them."""

from __future__ import annotations

import argparse

from pipeline.cli import wording
from pipeline.cli.arguments import folder_and_step
from pipeline.cli.failures import UsageError
from pipeline.cli.messages import say, show
from pipeline.errors import DataError
from pipeline.tracing import read_traces
from pipeline.tracing.results import annotate_source, tensor_table


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="a run's folder or URL, RUN@STEP, or a folder of traces")
    add("--step", type=int, metavar="N", help="the step to show (default: the last that was traced)")
    add("--skipped", action="store_true", help="also list the tensors that were not traced, and why")
    add("--tensor", metavar="NAME", help="show this tensor at every traced step instead")


def execute(arguments: argparse.Namespace) -> int:
    folder, step = folder_and_step(arguments.folder, arguments.step, "the folder")
    try:
        traces = read_traces(folder)
    except DataError as error:
        raise UsageError(str(error)) from None
    try:
        if arguments.tensor is not None:
            series = traces.series(arguments.tensor)
        else:
            trace = traces.latest if step is None else traces[step]
    except KeyError as error:
        raise UsageError(error.args[0]) from None
    if arguments.tensor is not None:
        names = list(dict.fromkeys(name for values in series.values() for name in values))
        rows = [
            (str(step), *(f"{values[name]:.6g}" if name in values else "" for name in names))
            for step, values in series.items()
        ]
        wording.show_table([("step", *names), *rows], "  ")
        return 0
    show("\n\n".join(filter(None, [tensor_table(trace, skipped=arguments.skipped), annotate_source(trace)])))
    if len(traces) > 1:
        say(f"{len(traces):,} steps were traced, from {min(traces)} to {max(traces)}; --step picks one")
    return 0
