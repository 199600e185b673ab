"""List the records that a run trained on at one step: the whole global batch, one record a line.

It reads the data again from the nearest position that the run kept, runs no model, and writes nothing into
DIR. The run may still be going. After `pack`, a record's last child number is the offset of its piece.
"""

from __future__ import annotations

import argparse
import contextlib
import json

from pipeline.cli import wording
from pipeline.cli.arguments import folder_and_step, positive
from pipeline.cli.failures import UsageError
from pipeline.cli.invocation import Invocation, add_run
from pipeline.cli.messages import printable, say, show
from pipeline.errors import CheckpointError


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--step", type=positive, metavar="N", help="the step, counted from 1; or give DIR as RUN@STEP"
    )
    parser.add_argument("--json", action="store_true", help="print each record as a JSON object")


def execute(arguments: argparse.Namespace) -> int:
    given, step = folder_and_step(arguments.folder, arguments.step, "the run folder")
    if step is None:
        raise UsageError("give the step, with --step N")
    folder = given.absolute()
    invocation = Invocation.again(given, arguments, "records", "--step", str(step))
    with contextlib.chdir(invocation.directory):
        try:
            keys = invocation.pipeline().records(folder, step)
        except CheckpointError as error:
            raise UsageError(str(error)) from None
    for key in keys:
        show(json.dumps(key.as_dict()) if arguments.json else printable(str(key), one_line=True))
    say(f"step {step} has {wording.counted(len(keys), 'record')}")
    return 0
