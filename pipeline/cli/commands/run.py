"""Run a pipeline. The same command with the same --run-dir goes on from the last checkpoint."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import re
import shlex
import shutil
import threading
import time
from pathlib import Path

from pipeline.builder import GRACE, STALL, Pipeline, new_run
from pipeline.checkpoint.store import RunFolder
from pipeline.cli import next_command, wording
from pipeline.cli.arguments import add_pipeline, load_pipeline
from pipeline.cli.failures import CLOSED_PIPE, FAILED, USAGE, UsageError, report
from pipeline.cli.hosts import JobMember, add_hosts, on_hosts
from pipeline.cli.invocation import Invocation
from pipeline.cli.messages import say
from pipeline.cli.progress import reporting
from pipeline.definition.options import seconds
from pipeline.engine.run import Run
from pipeline.engine.stats.meters import RunStats
from pipeline.errors import ChangedError, CheckpointError, PipelineError
from pipeline.storage.commit_log import TakenOver
from pipeline.storage.local import LocalPath
from pipeline.storage.paths import Location, locate
from pipeline.tracing.errors import NumericsError
from runners.exports import loading_modules


def configure(parser: argparse.ArgumentParser) -> None:
    add_pipeline(parser)
    add = parser.add_argument
    add(
        "--run-dir",
        metavar="DIR",
        help="the folder or URL for the log, checkpoints and summary (default: a new runs/NAME/TIME)",
    )
    add(
        "--accept-changes",
        action="store_true",
        help="go on although the code, args, batch size, mixture or skip_batches have changed",
    )
    add(
        "--from",
        dest="start_from",
        metavar="RUN",
        help="start a new run from another's checkpoint: RUN for its newest, RUN@STEP or RUN@best",
    )
    add("--shard", metavar="INDEX/COUNT", type=_shard, help="read only part INDEX of COUNT, counted from 0")
    add(
        "--grace",
        metavar="TIME",
        type=_time,
        default=GRACE,
        help="how long a stop waits for a running function (default: 5s)",
    )
    add(
        "--stall",
        metavar="TIME",
        type=_time,
        default=STALL,
        help="report a call that takes this long; 0 never reports (default: 60s)",
    )
    add(
        "--cluster",
        metavar="ADDRESS",
        help='the Dask scheduler for stages with "runner: dask", or "local" to start one',
    )
    add("--eager", action="store_true", help="run without jit or workers, so print and breakpoint() work")
    add("--timeline", action="store_true", help="write a timeline.json for Perfetto in the run's folder")
    add_hosts(parser)


def execute(arguments: argparse.Namespace) -> int:
    return on_hosts(arguments, _run, has_folder=bool(arguments.run_dir))


def _run(arguments: argparse.Namespace, job: JobMember) -> int:
    given = locate(arguments.run_dir, "a run folder") if arguments.run_dir else None
    shard = [arguments.shard] if arguments.shard else []
    invocation = Invocation(os.getcwd(), arguments.file, [*arguments.overrides, *shard])
    with loading_modules():
        pipe = load_pipeline(arguments, shard)
    if arguments.run_dir == "":
        raise UsageError("--run-dir is empty")
    if arguments.start_from == "":
        raise UsageError("--from is empty")
    folder = given or _new_folder(pipe, arguments.file)
    run = new_run(
        pipe,
        folder,
        arguments.grace,
        arguments.stall or None,
        arguments.timeline,
        arguments.eager,
        arguments.cluster,
        arguments.accept_changes,
        arguments.start_from,
    )
    trains = any(stage.trains for stage in pipe.stages)
    sinks = [sink for stage in pipe.stages for sink in getattr(stage, "sinks", ())]
    prints = any(getattr(sink, "path", None) == "-" for sink in sinks)
    signals = arguments.signals
    status = 0
    started = already_finished = taken_over = refused = False
    non_finite = None
    # A new folder is kept only once the run has started, and then the next command must name it.
    in_folder = [*arguments.words, *([] if arguments.run_dir else ["--run-dir", str(folder)])]
    try:
        with signals.calling(functools.partial(_stop, run, arguments.grace)), run:
            started = True
            already_finished = run._execution.already_finished
            if not already_finished:
                say(f"running {pipe.name or arguments.file} in {folder}")
            if trains and job.number == 0:
                invocation.save(folder, pipe)
            unit = "step" if trains else "item"
            progress = reporting(run.stats, unit, prints=prints, verbose=arguments.verbose)
            with contextlib.nullcontext() if arguments.eager else progress:
                next(run, None)
    except Exception as error:
        if not started and signals.received and type(error) is PipelineError:
            say("stopped before the run had started")
        else:
            status = report(error)
            status = USAGE if isinstance(error, CheckpointError) and not started else status
            if isinstance(error, ChangedError):
                refused = True
                if line := next_command.after_refusal(
                    error, in_folder if started else arguments.words, folder
                ):
                    say(line)
            faults = [error, *getattr(error, "others", ())]
            taken_over = any(isinstance(fault, TakenOver) for fault in faults)
            non_finite = next((fault for fault in faults if isinstance(fault, NumericsError)), None)
    if not started:
        if not arguments.run_dir and isinstance(folder, LocalPath):
            _remove(folder)
        return status or 128 + int(signals.received)
    if status == CLOSED_PIPE or taken_over or refused:
        return status
    stats = run.stats()
    _summarize(stats, folder, trains, bool(sinks), arguments.verbose, already_finished)
    if stats.status == "finished":
        return status
    if stats.status == "incomplete":
        return status or FAILED
    if non_finite is not None and not run.live:
        if not non_finite.blame:
            where = ", run on every host" if job.size > 1 else ""
            command = shlex.join(["pipectl", "replay", str(folder), *job.flags])
            say(f"to find the line and the record{where}: {command}")
        if non_finite.skip_batches:
            say(next_command.skipping(non_finite, in_folder, pipe))
    elif RunFolder(folder).checkpoint_folders():
        say(next_command.resuming(in_folder))
    return status or (128 + int(signals.received) if signals.received else FAILED)


def _stop(run: Run, grace: float, ended: threading.Event) -> None:
    """Answer a signal. A live source cannot be read again, so its items may finish while any still move."""
    if run.live:
        run.request_stop()
        say("stopping after the items that were already read; a second signal exits at once")
        before = None
        while (counts := [stage.items_out for stage in run.stats().stages.values()]) != before:
            before = counts
            if ended.wait(grace):
                return
        say(f"no item has moved for {wording.duration(grace)}, so the unfinished items are dropped")
        run.cancel()
    else:
        run.cancel()
        say("stopping; a second signal exits at once")


def _summarize(
    stats: RunStats, folder: Location, trains: bool, writes: bool, verbose: int, already_finished: bool
) -> None:
    counts = [f"{wording.counted(stats.read, 'record')} read"]
    counts += [wording.counted(stats.steps, "step")] * trains
    counts += [f"{wording.counted(stats.written, 'row')} written"] * writes
    counts += [f"{wording.counted(stats.items, 'item')} out"] * (not trains and not writes)
    ending = f"{stats.status} after {wording.duration(stats.seconds)}"
    say(f"{'the figures of the earlier run' if already_finished else ending}: {', '.join(counts)}")
    if stats.metrics:
        say(wording.metrics(stats))
    if stats.rejected:
        say(f"{wording.counted(stats.rejected, 'record')} set aside, listed in {_lists(folder, 'rejected')}")
    if stats.unrouted:
        say(f"{wording.counted(stats.unrouted, 'row')} not written, since no sink's where was true")
    if stats.dropped:
        say(f"{wording.counted(stats.dropped, 'record')} dropped, listed in {_lists(folder, 'dropped')}")
    if already_finished:
        return
    if verbose:
        rows = [
            (name, f"{s.items_in:,}", f"{s.items_out:,}", f"{s.rejected:,}", f"{s.busy_seconds:.2f} s")
            for name, s in stats.stages.items()
        ]
        say("\n".join(wording.columns([("stage", "in", "out", "set aside", "busy"), *rows])))
    if stats.verdict and stats.status != "failed":
        say(str(stats.verdict))


def _lists(folder: Location, fate: str) -> str:
    """Name the files that list the records with this `fate`. Each host, also an earlier one, has its own."""
    name = f"{fate}.jsonl"
    own, others = folder / name, []
    with contextlib.suppress(OSError):
        paths = (folder / "hosts" / host / name for host in (folder / "hosts").names())
        others = list(itertools.islice((path for path in paths if path.exists()), 2))
    if not others:
        return str(own)
    named = others[0] if len(others) == 1 else folder / "hosts" / "*" / name
    return f"{own} and {named}" if own.exists() else str(named)


def _new_folder(pipe: Pipeline, file: str) -> LocalPath:
    """Make `runs/NAME/TIME` at once, so that two runs that start in the same second get one each."""
    path = Path(file).absolute()
    name = pipe.name or (path.parent.name if path.stem == "pipeline" else path.stem)
    parent = LocalPath("runs", re.sub(r"[^\w.-]+", "-", name)[:60].strip("-.") or "pipeline")
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = parent / (stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.is_dir():
                raise UsageError(f"{folder} cannot be made: {error.strerror}; give --run-dir") from None
    return folder


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
        folder.parent.parent.rmdir()


def _shard(text: str) -> str:
    found = re.fullmatch(r"(\d+)[/,](\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(
            f'must be INDEX/COUNT with INDEX below COUNT, as in 0/4, not "{text}"'
        )
    return f"shard=[{found[1]}, {found[2]}]"


def _time(text: str) -> float:
    try:
        return float(text) if re.fullmatch(r"\d+\.?\d*|\.\d+", text) else seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
