"""Find the operation, the line and the record that turned a run's state non-finite.

It trains again from the last checkpoint, and writes only to DIR/failure. The exit status is 1 if the fault
does not come again. To replay a run of several hosts, start it on all of them, as you did the run.
"""

from __future__ import annotations

import argparse
import contextlib

from pipeline.cli.arguments import existing_folder
from pipeline.cli.failures import FAILED, UsageError
from pipeline.cli.hosts import add_hosts, on_hosts
from pipeline.cli.invocation import Invocation, add_run
from pipeline.cli.messages import say, show
from pipeline.device.non_finite_report import NonFiniteReport


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_hosts(parser)


def execute(arguments: argparse.Namespace) -> int:
    return on_hosts(arguments, lambda arguments, _: _replay(arguments))


def _replay(arguments: argparse.Namespace) -> int:
    given = existing_folder(arguments.folder, "the run folder")
    folder = given.absolute()
    report = NonFiniteReport.load(folder)
    if report is None:
        raise UsageError(f"there is nothing to replay: no state turned non-finite in {given}")
    invocation = Invocation.again(given, arguments, "replay")
    say(f"in the run, {report}")
    with contextlib.chdir(invocation.directory):
        blame = invocation.pipeline().replay(folder)
    if blame is None:
        show(f"the fault does not reproduce: this time the state stayed finite through step {report.last}")
        say(
            "the code or the data may have changed, or the run does not repeat exactly; with the override"
            " trace.check_numerics=true, a run reports the cause itself"
        )
        return FAILED
    show(str(blame))
    say(f"the state, batch and key of step {blame.step} are in {given / 'failure' / 'inputs.npz'}")
    return 0
