"""Turns a format's records into items, by decoding the raw ones and rejecting the bad ones."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

from pipeline.data import columns
from pipeline.data.chunk import Block
from pipeline.data.keys import Key
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.sources.reading.format import BadRecord, Format, Piece
from pipeline.sources.reading.parts import Part
from pipeline.sources.reading.remote_read import UnreadRecords

_MOST_ROWS = 2**53


class RestOfPartLost(DataError):
    """A bad record after which no row can be read, up to the row `until`."""

    until: int | None = None


def reject(context: Context, part: Part, fault: BadRecord, epoch: int) -> None:
    """Pass a bad record to `context.reject`, which raises unless `max_errors` allows it."""
    key = Key(context.name, fault.row, epoch, part.file.name, part.number, line=fault.line)
    error = RestOfPartLost(fault.message, key=key) if fault.ends_part else DataError(fault.message, key=key)
    # Shards that read the same part would each have kept only some of its rows.
    if isinstance(error, RestOfPartLost) and context.shard[1] == 1:
        error.until = part.stop or _MOST_ROWS
    context.reject(error)


def faults_of(piece: Piece, context: Context, turn: tuple[int, int]) -> Sequence[BadRecord]:
    """The bad records of `piece` that a shard must reject, if it keeps that `turn` of the records.

    Lanes share them out, so that the count is the same on any number of hosts.
    """
    index, count = turn if context.lanes > 1 else (0, 1)
    return [fault for fault in piece.faults if fault.row % count == index]


def to_report(part: Part, piece: Piece) -> list[tuple[Part, Piece]]:
    """What `report` needs of a piece, without its data, or nothing if it has nothing to report."""
    return [(part, piece._replace(data=[]))] if piece.notes or piece.faults else []


def report(context: Context, part: Part, piece: Piece, epoch: int, turn: tuple[int, int]) -> None:
    """Report all of a piece's warnings and bad records at once, before a shuffle mixes its records."""
    for note in piece.notes:
        context.warn(note)
    for fault in faults_of(piece, context, turn):
        reject(context, part, fault, epoch)


def decoded(format: Format, block: Block, context: Context) -> Generator[Block]:
    """Yield `block` with its raw records decoded. A bad record is rejected, and splits the block."""
    if not format.raw:
        yield block
        return
    if isinstance(block.data, UnreadRecords):
        yield from _around_failures(block, block.data.failures(), context)
        return
    records = iter(columns.rows_of(block.data))
    first = 0
    while True:
        items: list[Any] = []
        failure = None
        try:
            items.extend(map(format.decode, records))
        except DataError as error:
            failure = error
        if items:
            yield sliced(block, first, first + len(items))._replace(data=items)
        if failure is None:
            return
        first += len(items) + 1
        failure.key = block.keys[first - 1]
        context.reject(failure)
        yield sliced(block, first, first)


def _around_failures(block: Block, failures: list[tuple[int, str]], context: Context) -> Generator[Block]:
    """As `decoded`, for records that a cluster's worker has already tried to decode."""
    first = 0
    for at, message in failures:
        if at > first:
            yield sliced(block, first, at)
        context.reject(DataError(message, key=block.keys[at]))
        first = at + 1
        yield sliced(block, first, first)
    if first < len(block.data):
        yield sliced(block, first, len(block.data))


def sliced(block: Block, start: int, stop: int) -> Block:
    index = range(start, stop)
    state = block.state
    return Block(columns.take(block.data, index), block.keys.take(index), lambda i: state(start + i))
