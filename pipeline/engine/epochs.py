"""Every stream starts here, where a source's epochs are read one after another as chunks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any

from pipeline.data.chunk import Chunk, Position, Stopped
from pipeline.definition.growth import grows
from pipeline.definition.nodes import NoItems, Reader
from pipeline.engine.context import NodeContext
from pipeline.engine.starving import EmptyEpochs


def read_epochs(reader: Reader, context: NodeContext, first: int, state: Any) -> Generator[Chunk]:
    """Read the context's epochs, numbered from `first`. This is where a stop takes effect, as `Stopped`.

    The source's `state` in a position is its epoch, and its reader's state within that epoch.
    """
    epochs = context.epochs
    epoch, within = state or (first, None)
    empty_epochs = EmptyEpochs(context.progress, context.lanes)
    try:
        while (epochs is None or epoch < first + epochs) and not context.stopping:
            context.check()
            empty = within is None
            end = None
            with contextlib.closing(reader.read(epoch, within)) as blocks:
                for data, keys, state_at in blocks:
                    empty = empty and not len(data)
                    context.progress.records += len(data)
                    end = functools.partial(state_at, len(data))
                    yield Chunk(data, keys, _marks(reader, context.name, epoch, state_at))
                    context.check()
                    if context.stopping and not reader.drains:
                        break
            context.check()
            if reader.live or context.stopping or grows(context.node):
                break
            if epochs is None and empty_epochs.show_no_items(empty):
                index, count = context.shard
                unit = "lane" if context.lanes > 1 else "shard"
                share = f" in {unit} {index} of {count}" if count > 1 else ""
                raise NoItems(f"the source has no items{share}, so endless epochs would never give one")
            if end is not None:
                context.adopt_losses(end)
            epoch, within = epoch + 1, None
            context.progress.epochs += 1
            yield Chunk.empty(_marks(reader, context.name, epoch, reader.next_epoch()))
        # `Stopped` leaves part-filled batches for the resumed run to read again. If no later run can read
        # those items, end the data normally instead, so that the stages flush them.
        if context.stopping and not reader.live and not (reader.drains and context.run_dir is None):
            raise Stopped
    finally:
        reader.end_reading()


def _marks(
    reader: Reader, name: str, epoch: int, state: Callable[..., Any] | None
) -> Callable[..., Position]:
    tallies = {} if reader.tallies is None else reader.tallies.entries
    return lambda *consumed: {name: [epoch, state and state(*consumed)], **tallies}
