"""Find the operation, the line and the record that turned a run's state non-finite.

It trains again from the last checkpoint, and writes only to DIR/failure. The exit status is 1 if the fault
does not come again.
"""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path

from pipeline.cli.arguments import load_pipeline
from pipeline.cli.failures import FAILED, UsageError
from pipeline.cli.messages import say, show
from pipeline.cli.origin import Origin
from pipeline.models.alarm import Alarm


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="applied after those of the run"
    )
    parser.add_argument("--file", help="the pipeline's YAML, if it has moved or was run from Python")


def execute(arguments: argparse.Namespace) -> int:
    given = Path(arguments.folder).expanduser()
    folder = given.absolute()
    if not folder.is_dir():
        raise UsageError(f"the run folder {given} does not exist")
    alarm = Alarm.load(folder)
    if alarm is None:
        raise UsageError(f"there is nothing to replay: no state turned non-finite in {given}")
    origin = _origin(folder, arguments.file)
    say(f"in the run, {alarm}")
    with contextlib.chdir(origin.directory):
        named = argparse.Namespace(file=origin.file, overrides=origin.overrides)
        blame = load_pipeline(named, arguments.overrides).replay(folder)
    if blame is None:
        show(f"the fault does not reproduce: this time the state stayed finite through step {alarm.last}")
        say(
            "the code or the data may have changed, or the run does not repeat exactly; with the override"
            " trace.check_numerics=true, a run reports the cause itself"
        )
        return FAILED
    show(str(blame))
    say(f"the state, batch and key of step {blame.step} are in {given / 'failure' / 'inputs.npz'}")
    return 0


def _origin(folder: Path, file: str | None) -> Origin:
    origin = Origin.load(folder)
    if file is not None:
        return Origin(os.getcwd(), file, origin.overrides if origin else [])
    if origin is None:
        raise UsageError(
            f'"pipectl run" did not make {folder}: give --file, or call pipe.replay(run_dir) in Python'
        )
    if not os.path.isdir(origin.directory) or not os.path.isfile(os.path.join(origin.directory, origin.file)):
        raise UsageError(f"the run was of {origin.file} in {origin.directory}, which is gone; give --file")
    return origin
