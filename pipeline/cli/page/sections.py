"""What the report says. A part of the folder that is damaged costs only its own section."""

from __future__ import annotations

import collections
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pipeline.cli import wording
from pipeline.cli.page.drawings import Curve, chart, graph
from pipeline.cli.page.markup import Markup, table, tag
from pipeline.data.keys import Key
from pipeline.engine.stats.meters import RunStats
from pipeline.engine.stats.status import Status
from pipeline.errors import PipelineError
from pipeline.events import read_events
from pipeline.tracing import read_traces

_CHARTS, _TENSORS, _RECORDS = 60, 300, 200
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def page(folder: Path, status: Status) -> str:
    stats, curves = status.stats, collections.defaultdict[str, Curve](Curve)
    name, marked = stats.name or "run", stats.verdict.stage if stats.verdict else None
    captions = {
        name: stage.kind + f", {stage.workers} workers" * (stage.workers > 1)
        for name, stage in stats.stages.items()
    }

    def metrics() -> Iterator[Markup]:
        try:
            for event in read_events(folder / "events", kinds="scalar"):
                if not event.tag.startswith("trace/"):
                    curves[event.tag].add(event.step, event.value)
        finally:
            yield from _metrics(curves)

    body = [
        tag("h1", name),
        tag("p", wording.standing(status)),
        *([tag("p", stats.error, class_="error")] if stats.error else []),
        *([tag("p", stats.verdict, class_="verdict")] if stats.verdict else []),
        *_section("Graph", folder, lambda: iter([graph(status.graph, captions, marked)])),
        *_section("Metrics", folder, metrics),
        *_section("Time per stage", folder, lambda: _times(stats, marked)),
        *_section("Queue depths", folder, lambda: _queues(stats, curves)),
        *_section("Traced tensors", folder, lambda: _tensors(folder)),
        *_section("Rejected records", folder, lambda: _rejected(folder, stats.rejected)),
    ]
    style = Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"{name}: pipectl report"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def _section(title: str, folder: Path, parts: Callable[[], Iterator[Markup]]) -> Iterator[Markup]:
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


def _charts(groups: Mapping[str, Mapping[str, Curve]]) -> Iterator[Markup]:
    if groups:
        yield tag(
            "div", *itertools.starmap(chart, itertools.islice(groups.items(), _CHARTS)), class_="charts"
        )
    if len(groups) > _CHARTS:
        yield tag("p", f"The first {_CHARTS} of {len(groups):,}; TensorBoard shows them all.")


def _metrics(curves: Mapping[str, Curve]) -> Iterator[Markup]:
    groups: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for name, curve in curves.items():
        kind, _, rest = name.partition("/")
        if kind in ("train", "eval"):
            groups[rest][kind] = curve
        elif kind != "pipeline":
            groups[name]["last"] = curve
    yield from _charts(groups)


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


def _tensors(folder: Path) -> Iterator[Markup]:
    if not any((folder / "trace" / "steps").glob("*.npz")):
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


def _rejected(folder: Path, count: int) -> Iterator[Markup]:
    if not (path := folder / "rejected.jsonl").exists():
        return
    with path.open("rb") as file:
        entries = [json.loads(line) for line in itertools.islice(file, _RECORDS) if line.endswith(b"\n")]
    if count > len(entries):
        yield tag("p", f"The first {len(entries):,} of {count:,}; rejected.jsonl has them all.")
    rows = [
        (entry["stage"], Key(**entry["key"]) if entry["key"] else "", entry["error"]) for entry in entries
    ]
    yield table(["stage", "record", "error"], rows)
