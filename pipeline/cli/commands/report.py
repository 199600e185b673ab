"""Write one HTML page about a run, finished or not. It holds no script and loads nothing else."""

from __future__ import annotations

import argparse
import collections
import io
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from pipeline.checkpoint.store import RunFolder
from pipeline.cli import steering, wording
from pipeline.cli.failures import UsageError
from pipeline.cli.markup import Curve, Markup, chart, graph, table, tag
from pipeline.cli.messages import show
from pipeline.data.keys import Key
from pipeline.engine.stats.meters import RunStats
from pipeline.engine.stats.status import StatusFile, read_status
from pipeline.errors import PipelineError
from pipeline.events import read_events
from pipeline.storage.paths import Location, locate
from pipeline.storage.segments import Segments
from pipeline.tracing import read_traces

_CHARTS, _TENSORS, _RECORDS = 60, 300, 200
_CHANGES = 1000
_RECORD_BYTES = 1 << 20
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run's folder or URL")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write (default: DIR/report.html)")


def execute(arguments: argparse.Namespace) -> int:
    folder = locate(arguments.folder, "a run folder")
    if (status := read_status(folder)) is None:
        raise UsageError(f'no run has started in "{folder}"')
    path = locate(arguments.output, "the report") if arguments.output else folder / "report.html"
    text = page(folder, status)
    try:
        path.write_bytes(text.encode())
    except OSError as error:
        raise UsageError(
            f'"{path}" cannot be written: {error.strerror or error}; give another --output'
        ) from None
    show(str(path))
    return 0


def page(folder: Location, status: StatusFile) -> str:
    """The report, as HTML."""
    stats = status.stats
    curves: dict[str, Curve] = collections.defaultdict(Curve)
    name = stats.name or "run"
    slowest = stats.verdict.stage if stats.verdict else None
    captions = {
        name: stage.kind + f", {stage.workers} workers" * (stage.workers > 1)
        for name, stage in stats.stages.items()
    }

    def metrics() -> Iterator[Markup]:
        try:
            for event in read_events(RunFolder(folder).events, kinds="scalar"):
                if not event.tag.startswith("trace/"):
                    curves[event.tag].add(event.step, event.value)
        finally:
            yield from _metrics(curves, stats)

    body = [
        tag("h1", name),
        tag("p", wording.standing(status)),
        *([tag("p", stats.error, class_="error")] if stats.error else []),
        *([tag("p", stats.verdict, class_="verdict")] if stats.verdict else []),
        *_section("Graph", folder, lambda: iter([graph(status.graph, captions, slowest)])),
        *_section("Metrics", folder, metrics),
        *_section("Changes and skips", folder, lambda: _changes(stats)),
        *_section("Sources", folder, lambda: _sources(stats, curves)),
        *_section("Time per stage", folder, lambda: _times(stats, slowest)),
        *_section("Queue depths", folder, lambda: _queues(stats, curves)),
        *_section("Traced tensors", folder, lambda: _tensors(folder)),
        *_section("Rejected records", folder, lambda: _rejected(folder, status)),
    ]
    style = Markup(Path(__file__).with_name("report.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"{name}: pipectl report"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def _section(title: str, folder: Location, parts: Callable[[], Iterator[Markup]]) -> Iterator[Markup]:
    """A damaged part of the run folder spoils only its own section."""
    found = []
    try:
        for part in parts():
            found.append(part)
    except (PipelineError, OSError, ValueError, LookupError, TypeError) as error:
        # The folder's own path may have come from the environment.
        text = str(error).replace(f"{folder.absolute()}/", "").replace(f"{folder}/", "")
        found.append(tag("p", f"This could not be read in full: {text}", class_="error"))
    if found:
        yield tag("section", tag("h2", title), *found)


def _charts(groups: Mapping[str, Mapping[str, Curve]], changed: Collection[int] = ()) -> Iterator[Markup]:
    if groups:
        shown = itertools.islice(groups.items(), _CHARTS)
        yield tag("div", *(chart(title, curves, changed) for title, curves in shown), class_="charts")
    if len(groups) > _CHARTS:
        yield tag("p", f"The first {_CHARTS} of {len(groups):,}; TensorBoard shows them all.")


def _changed_steps(stats: RunStats) -> set[int]:
    return {each["step"] for each in stats.changes}


def _metrics(curves: Mapping[str, Curve], stats: RunStats) -> Iterator[Markup]:
    groups: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for name, curve in curves.items():
        kind, _, rest = name.partition("/")
        held_out, _, metric = rest.partition("/")
        if kind == "eval" and f"train/{metric}" in curves and f"train/{rest}" not in curves:
            groups[metric][f"eval/{held_out}"] = curve
        elif kind in ("train", "eval"):
            groups[rest][kind] = curve
        elif kind != "pipeline" and not (kind == "mixture" and stats.mixtures):
            groups[name]["last"] = curve
    yield from _charts(groups, _changed_steps(stats))


def _changes(stats: RunStats) -> Iterator[Markup]:
    rows = steering.changes_and_skips(stats)
    if len(rows) > _CHANGES:
        yield tag("p", f"The last {_CHANGES:,} of {len(rows):,}; summary.json has them all.")
    if rows:
        yield table(["when", "what"], rows[-_CHANGES:])


def _sources(stats: RunStats, curves: Mapping[str, Curve]) -> Iterator[Markup]:
    if rows := steering.source_shares(stats):
        yield table(rows[0], rows[1:])
    groups: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for mix, sources in stats.mixtures.items():
        for (figure, unit), name in itertools.product(
            [("share", "items"), ("token_share", "tokens")], sources
        ):
            if curve := curves.get(f"mixture/{mix}/{name}/{figure}"):
                groups[f"{mix}: share of the {unit} so far"][name] = curve
    yield from _charts(groups, _changed_steps(stats))


def _queues(stats: RunStats, curves: Mapping[str, Curve]) -> Iterator[Markup]:
    depths = {name: curves.get(f"pipeline/{name}/queue_depth") for name in stats.stages}
    used = {name: curve for name, curve in depths.items() if curve and any(y for _, y in curve.points())}
    yield from _charts({name: {"items": curve} for name, curve in used.items()})


def _times(stats: RunStats, marked: str | None) -> Iterator[Markup]:
    rows = []
    for name, stage in stats.stages.items():
        share = min(1.0, stage.busy_seconds / stage.workers / max(stats.seconds, 1e-9))
        bar = tag("div", style=f"width:{share:.1%}", class_="marked" if name == marked else "plain")
        times = stage.busy_seconds, stage.input_wait_seconds, stage.output_wait_seconds
        counts = stage.workers, stage.items_in, stage.items_out, stage.rejected
        cells = *(f"{each:.2f}\N{NO-BREAK SPACE}s" for each in times), *(f"{each:,}" for each in counts)
        rows.append((name, tag("div", bar, class_="bar"), *cells, ", ".join(stage.notes.values())))
    header = "stage", "share of the run", "busy", "input wait", "output wait"
    yield table([*header, "workers", "in", "out", "set aside", ""], rows)


def _tensors(folder: Location) -> Iterator[Markup]:
    if not any(name.endswith(".npz") for name in (folder / "trace" / "steps").names()):
        return
    traces = read_traces(folder)
    first, latest = traces[min(traces)], traces.latest
    statistics = latest.report.statistics
    tensors = [tensor for tensor in latest.report.traced if tensor.name in latest]
    tensors.sort(key=lambda tensor: all(map(math.isfinite, latest[tensor.name].values())))
    shown = f" The first {_TENSORS} of {len(tensors):,} tensors." * (len(tensors) > _TENSORS)
    steps = wording.counted(len(traces), "step")
    yield tag(
        "p", f"{steps} traced. Values at step {latest.step:,}, then in brackets at {first.step:,}.{shown}"
    )
    rows = []
    for tensor in tensors[:_TENSORS]:
        now, then, operation = latest[tensor.name], first.get(tensor.name, {}), tensor.operation
        place = f"{Path(operation.file).name}:{operation.line}" if operation.file else ""
        values = (
            f"{now[each]:.4g}" + (f" ({then[each]:.4g})" if each in then else "") for each in statistics
        )
        rows.append((tensor.name, tensor.type, place, *values))
    yield table(["tensor", "type", "line", *statistics], rows)


def _first_rejected(folder: Location, status: StatusFile) -> list[bytes]:
    path = folder / "rejected.jsonl"
    if status.listed_in:
        Segments.behind(path).fetch(status.listed_in["rejected"], start := io.BytesIO(), _RECORD_BYTES)
        return start.getvalue().splitlines(keepends=True)[:_RECORDS]
    if not path.exists():
        return []
    with path.open("rb") as file:
        return list(itertools.islice(file, _RECORDS))


def _rejected(folder: Location, status: StatusFile) -> Iterator[Markup]:
    entries = [json.loads(line) for line in _first_rejected(folder, status) if line.endswith(b"\n")]
    if not entries:
        return
    if (count := status.stats.rejected) > len(entries):
        yield tag("p", f"The first {len(entries):,} of {count:,}; rejected.jsonl has them all.")
    rows = [
        (entry["stage"], Key(**entry["key"]) if entry["key"] else "", entry["error"]) for entry in entries
    ]
    yield table(["stage", "record", "error"], rows)
