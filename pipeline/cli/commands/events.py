"""Read a TensorBoard log, whoever wrote it. Without --tag, --follow, --json or --csv it lists the tags."""

from __future__ import annotations

import argparse
import sys
import threading
from collections.abc import Iterable, Iterator

from pipeline.cli import wording
from pipeline.cli.failures import UsageError
from pipeline.cli.messages import printable, say, show
from pipeline.errors import did_you_mean
from pipeline.events import Event, EventLogError, EventReader, Histogram, read_events
from pipeline.events.export import csv_lines, jsonl_lines


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", help="a run folder, any folder with event files below it, one file, or a URL")
    add(
        "--tag",
        action="append",
        help="print the values of this tag, or of a pattern such as 'eval/*'; may be repeated",
    )
    add("--follow", action="store_true", help="keep printing new values, until Ctrl-C")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a line of JSON for each value")
    formats.add_argument("--csv", action="store_true", help="print a row of CSV for each value")


def execute(arguments: argparse.Namespace) -> int:
    try:
        reader = EventReader(arguments.path, tags=arguments.tag)
        if arguments.follow:
            stop = threading.Event()
            with arguments.signals.calling(lambda _: stop.set()):
                _print(reader.follow(stop=stop), arguments)
            return 128 + int(arguments.signals.received)
        if not (arguments.tag or arguments.json or arguments.csv):
            _list_tags(reader.read())
        elif not _print(reader.read(), arguments) and arguments.tag:
            tags = {event.tag for event in read_events(arguments.path)}
            raise UsageError(f'no tag matches "{arguments.tag[0]}"; {did_you_mean(arguments.tag[0], tags)}')
    except EventLogError as error:
        if error.__cause__ is None:
            raise UsageError(str(error)) from None
        raise
    for line in reader.cut:
        say(f"warning: {line}")
    return 0


def _print(events: Iterable[Event], arguments: argparse.Namespace) -> int:
    count = 0

    def counted() -> Iterator[Event]:
        nonlocal count
        for event in events:
            count += 1
            yield event

    write = sys.stdout.write if arguments.json or (arguments.csv and not sys.stdout.isatty()) else _show_line
    for line in (jsonl_lines if arguments.json else csv_lines if arguments.csv else _plain_lines)(counted()):
        write(line)
        if arguments.follow:
            sys.stdout.flush()
    return count


def _show_line(line: str) -> None:
    show(line.removesuffix("\n"))


def _plain_lines(events: Iterable[Event]) -> Iterator[str]:
    for event in events:
        cells = event.run, event.tag, str(event.step), _value(event)
        yield "\t".join(printable(cell, one_line=True) for cell in cells)


def _list_tags(events: Iterable[Event]) -> None:
    seen: dict[tuple[str, str], tuple[int, Event]] = {}
    try:
        for event in events:
            seen[event.run, event.tag] = seen.get((event.run, event.tag), (0,))[0] + 1, event
    finally:
        rows = [
            (*key, last.kind, f"{count:,}", str(last.step), _value(last))
            for key, (count, last) in sorted(seen.items(), key=lambda entry: _rank(*entry[0]))
        ]
        if rows:
            header = "run", "tag", "kind", "values", "last step", "last value"
            wording.show_table([header, *rows])
    if not seen:
        say("the log holds no values")


def _rank(run: str, tag: str) -> tuple[bool, str, str]:
    """The model's metrics come before the many figures about stages and tensors."""
    return tag.startswith(("pipeline/", "trace/")), run, tag


def _value(event: Event) -> str:
    value = event.value
    if isinstance(value, Histogram):
        span = f" from {value.edges[0]:.6g} to {value.edges[-1]:.6g}" if value.edges else ""
        return f"{sum(value.counts):,.0f} values{span}"
    if isinstance(value, bytes):
        return wording.counted(len(value), "byte")
    return f"{value:.7g}" if event.kind == "scalar" else wording.leaf_value(value)
