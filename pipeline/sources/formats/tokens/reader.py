"""Reads the windows or the documents of token files, in order or in a full shuffle."""

from __future__ import annotations

import functools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import buffers, exact
from pipeline.data.borrowed import BorrowedColumns
from pipeline.data.chunk import Block
from pipeline.data.columns import Columns, Data
from pipeline.data.keys import Index, Keys, RowKeys, as_array
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.sources.file_source import ChangeWatcher, PathSource
from pipeline.sources.filesystem.byte_ranges import ByteRanges
from pipeline.sources.filesystem.data_file import part_numbers
from pipeline.sources.filesystem.requests import REQUESTS, each
from pipeline.sources.formats.tokens.headers import Array, TokenFile
from pipeline.sources.formats.tokens.megatron import Gather
from pipeline.sources.indexed import IndexedReader
from pipeline.sources.reading.pool import PoolKeys

FIELD = "tokens"


class Windows(NamedTuple):
    """How files are cut into windows: see the options of the `tokens` source."""

    length: int
    overlap: int
    keeps_last: bool

    @property
    def stride(self) -> int:
        return self.length - self.overlap

    def of(self, file: TokenFile) -> tuple[int, int]:
        """The number of whole windows in `file`, and of the tokens after them."""
        whole, tail = divmod(file.tokens - self.overlap, self.stride)
        return (whole, tail) if whole > 0 else (0, file.tokens)


class TokenReader(IndexedReader):
    """Numbers the windows of all the files in turn, or without `windows`, their documents."""

    def __init__(
        self,
        source: PathSource,
        context: Context,
        files: Sequence[TokenFile],
        windows: Windows | None,
        ranges: ByteRanges,
    ) -> None:
        self._source = source
        self._files = files
        self._windows = windows
        self._ranges = ranges
        counts = list(map(self._count, files))
        super().__init__(context, sum(counts))
        self._starts = np.cumsum([0, *counts])
        self._parts = part_numbers([each.file for each in files])
        self._origins = [
            (each.file.name, self._parts[i], range(counts[i]), None) for i, each in enumerate(files)
        ]
        self._watch = context.shared("watch", lambda: ChangeWatcher(ranges.kept(), context))
        self._is_remote = any(each.file.filesystem for each in files)
        # Each file and index in a block costs some system calls, and a remote one some round trips.
        self.block_scale = 500 if self._is_remote else 1 if windows and len(files) == 1 else 3

    def identity(self) -> dict[str, Any]:
        indexes = [each.megatron.file for each in self._files if each.megatron]
        return self._source.describe([*(each.file for each in self._files), *indexes], self.context)

    def _count(self, file: TokenFile) -> int:
        if self._windows is None:
            assert file.megatron is not None
            return file.megatron.documents
        whole, tail = self._windows.of(file)
        return whole + (tail > 0 and self._windows.keeps_last)

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        yield from super().read(epoch, state)
        self._watch.check()
        if self._windows and not self._windows.keeps_last:
            self._drop_tails(self._windows, epoch)

    def _drop_tails(self, windows: Windows, epoch: int) -> None:
        shard, shards = self.context.shard
        for number in range(shard, len(self._files), shards):
            file = self._files[number]
            whole, tail = windows.of(file)
            if tail:
                self.context.drop(
                    RowKeys(
                        self.context.name, range(whole, whole + 1), epoch, file.file.name, self._parts[number]
                    ),
                    f"the file's last {tail:,} of {file.tokens:,} tokens fill no window of "
                    f'{windows.length:,}; to keep them, set last="keep"',
                )

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        numbers = as_array(index)
        keys = PoolKeys(self.context.name, epoch, self._origins, self._starts, numbers)
        try:
            return self._records(numbers), keys
        except DataError as error:
            if len(numbers) > 1:
                return self.fetch(numbers[:1], epoch)
            error.key = keys[0]
            self.context.reject(error)
            return [], keys.take(range(0))

    def _records(self, numbers: Array) -> Columns:
        owners = self._starts.searchsorted(numbers, "right") - 1
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        gather = functools.partial(self._ranges.gather, requests=max(1, REQUESTS // len(groups)))

        def read(places: Array) -> tuple[Array, Array]:
            owner = owners[places[0]]
            return self._tokens(self._files[owner], numbers[places] - self._starts[owner], gather)

        found = each(self.context, read, groups, self._is_remote and len(groups) > 1)
        length = self._windows and self._windows.length
        if length and sum(len(tokens) for tokens, _ in found) == len(numbers) * length:
            windows = buffers.empty((len(numbers), length), np.int32)
            for places, (tokens, _) in zip(groups, found, strict=True):
                windows[places if len(groups) > 1 else ...] = tokens.reshape(-1, length)
            return Columns({FIELD: windows}, len(numbers))
        cells = np.empty(len(numbers), object)
        for places, (tokens, counts) in zip(groups, found, strict=True):
            flat, stops = tokens.astype(np.int32), counts.cumsum().tolist()
            cells[places] = exact.objects([flat[a:b] for a, b in zip([0, *stops], stops, strict=False)])
        return BorrowedColumns({FIELD: cells}, len(numbers))

    def _tokens(self, file: TokenFile, rows: Array, gather: Gather) -> tuple[Array, Array]:
        """The tokens of some records of one file, end to end, and how many each record has."""
        if self._windows is None:
            assert file.megatron is not None
            firsts, counts = file.megatron.locate(rows, gather)
        else:
            firsts = rows * self._windows.stride
            counts = np.minimum(file.tokens - firsts, self._windows.length)
        width = file.dtype.itemsize
        tokens = gather(file.file, file.offset + firsts * width, counts * width).view(file.dtype)
        if not np.can_cast(file.dtype, np.int32):
            for extreme in (int(tokens.min(initial=0)), int(tokens.max(initial=0))):
                if not -(2**31) <= extreme < 2**31:
                    raise DataError(f"it holds {extreme:,}, which is no token id, since int32 cannot hold it")
        return tokens, counts

    def close(self) -> None:
        self._ranges.close()
