"""A source's epochs, one after another, as chunks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any

from pipeline.definition.chunk import Block, Chunk, Stopped
from pipeline.definition.keys import NO_KEYS
from pipeline.definition.nodes import Reader
from pipeline.engine.context import NodeContext
from pipeline.errors import DataError


def read_epochs(
    reader: Reader, context: NodeContext, first: int, epochs: int | None, state: Any
) -> Generator[Chunk]:
    """The source's state in a position is its epoch, and its reader's state within the epoch."""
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
            raise DataError("the source has no items, so endless epochs would never give one")
        if end is not None:
            context.adopt_losses(end)
        epoch, within = epoch + 1, None
        yield _chunk(context.name, epoch, Block([], NO_KEYS, lambda _: None))
    # A stop leaves part-filled batches to the resumed run. Where none will read those items, the data ends
    # instead.
    if context.stopping and not reader.live and not (reader.drains and context.run_dir is None):
        raise Stopped


def _chunk(name: str, epoch: int, block: Block) -> Chunk:
    state: Callable[[int], Any] = block.state
    return Chunk(block.data, block.keys, lambda i: {name: [epoch, state(i)]})
