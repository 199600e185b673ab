"""A source's epochs, one after another, as chunks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any

from pipeline.data.chunk import Block, Chunk, Stopped
from pipeline.definition.nodes import NoItems, Reader
from pipeline.engine.context import NodeContext


def read_epochs(
    reader: Reader, context: NodeContext, first: int, epochs: int | None, state: Any
) -> Generator[Chunk]:
    """The source's state in a position is its epoch, and its reader's state within the epoch."""
    try:
        yield from _epochs(reader, context, first, epochs, state)
    finally:
        reader.end_reading()


def _epochs(
    reader: Reader, context: NodeContext, first: int, epochs: int | None, state: Any
) -> Generator[Chunk]:
    epoch, within = state or (first, None)
    while (epochs is None or epoch < first + epochs) and not context.stopping:
        context.check()
        empty = within is None
        end = None
        with contextlib.closing(reader.read(epoch, within)) as blocks:
            for block in blocks:
                empty = empty and not len(block.data)
                end = functools.partial(block.state, len(block.data))
                yield _chunk(context.name, epoch, block)
                context.check()
                if context.stopping and not reader.drains:
                    break
        context.check()
        if reader.live or context.stopping:
            break
        if empty and epochs is None:
            index, count = context.shard
            share = f" in shard {index} of {count}" if count > 1 else ""
            raise NoItems(f"the source has no items{share}, so endless epochs would never give one")
        if end is not None:
            context.adopt_losses(end)
        epoch, within = epoch + 1, None
        yield _between_epochs(context.name, epoch, reader.next_epoch())
    # A stop leaves part-filled batches to the resumed run. Where none will read those items, the data ends
    # instead.
    if context.stopping and not reader.live and not (reader.drains and context.run_dir is None):
        raise Stopped


def _between_epochs(name: str, epoch: int, state: Callable[[], Any] | None) -> Chunk:
    return Chunk.empty(lambda: {name: [epoch, state and state()]})


def _chunk(name: str, epoch: int, block: Block) -> Chunk:
    state: Callable[[int], Any] = block.state
    return Chunk(block.data, block.keys, lambda i: {name: [epoch, state(i)]})
