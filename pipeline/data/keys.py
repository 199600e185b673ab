"""Keys say which record an item came from. A chunk holds them in bulk, and makes a `Key` only when asked."""

from __future__ import annotations

import abc
import bisect
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

Index: TypeAlias = range | np.ndarray[Any, Any]

READING_EPOCHS = 1_000_000
"""An endless sub-pipeline can be started many times, and each such reading takes this many epoch numbers."""


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    """Which record an item came from. Errors hold one, and `str` gives it in words.

    Attributes:
        source: The name of the source.
        row: The record's number, from 0, in its file, or in the source if that has no files.
        epoch: The epoch in which it was read, from 0. Each new reading of an endless sub-pipeline starts at
            the next multiple of 1,000,000.
        file: The file's path, if it came from one.
        part: The file's place in the source's sorted list, from 0.
        child: Its index among the outputs of each `flat_map` that it came through.
        line: The record's first line in a text file, from 1.
        members: For a batch, the keys of all its items. The other fields are then those of the first.

    Example:
        from pipeline import StageError

        try:
            Pipeline([1, 0]).map(lambda x: 1 / x).run_sync()
        except StageError as error:
            assert error.key.row == 1
    """

    source: str
    row: int
    epoch: int = 0
    file: str | None = None
    part: int = 0
    child: tuple[int, ...] = ()
    line: int | None = dataclasses.field(default=None, compare=False)
    members: Keys | None = dataclasses.field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        text = f"{self.file or self.source} row {self.row}"
        notes = [] if self.line is None else [f"line {self.line}"]
        if self.child:
            notes.append("child " + ".".join(map(str, self.child)))
        if self.epoch >= READING_EPOCHS and "/" in self.source:
            notes.append(f"epoch {self.epoch % READING_EPOCHS} of reading {self.epoch // READING_EPOCHS}")
        elif self.epoch:
            notes.append(f"epoch {self.epoch}")
        if notes:
            text += f" ({', '.join(notes)})"
        return text if self.members is None else f"the batch of {len(self.members)} that starts at {text}"

    @property
    def record(self) -> tuple[Any, ...]:
        """What stays the same for a record in every epoch, wherever its files are moved."""
        return (self.source, self.part, self.row, *self.child)

    def as_dict(self) -> dict[str, Any]:
        """Where the record is, as `rejected.jsonl` and `pipectl records --json` give it."""
        names = "source", "file", "row", "line", "epoch", "child"
        return {name: getattr(self, name) for name in names}


def records_in(key: Key) -> list[Key]:
    """The key itself, or the records of a batch, however deeply it is nested."""
    if key.members is None:
        return [key]
    return [record for member in key.members for record in records_in(member)]


def record_digest(identity: object, salt: bytes = b"") -> str:
    """The `id` that a list of lost records has for a `Key.record`, or for a text."""
    text = identity if isinstance(identity, str) else repr(identity)
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8, salt=salt).hexdigest()


def as_array(index: Index) -> np.ndarray[Any, Any]:
    return np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index


def hash_with(hashes: Any, numbers: Index) -> np.ndarray[Any, Any]:
    """Fold a number into each hash, by SplitMix64. `split` relies on the result never changing."""
    mixed = (as_array(numbers).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) ^ hashes
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> 31))


def hash_rows(parts: Index, rows: Index) -> np.ndarray[Any, Any]:
    return hash_with(hash_with(np.uint64(0), parts), rows)


def pick(values: Index, index: Index) -> Index:
    """`values[index]`, which stays a range where it can."""
    if isinstance(index, range):
        return values[index.start : index.stop : index.step]
    return index * values.step + values.start if isinstance(values, range) else values[index]


class Keys(abc.ABC):
    """The keys of a run of items: an immutable sequence that makes each `Key` only when it is asked for.

    Picking and joining keys cost no work for each item. A source makes them as `RowKeys`.

    Example:
        from pipeline.extend import RowKeys

        keys = RowKeys("numbers", range(100)).take(np.array([7, 3]))
        assert [key.row for key in keys] == [7, 3]
    """

    __slots__ = ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, i: int) -> Key: ...

    @abc.abstractmethod
    def take(self, index: Index) -> Keys:
        """Some of the keys.

        Args:
            index: An array of integers, or an ascending range.
        """

    def compact(self) -> Keys:
        """Equal keys that refer to nothing they do not need. Call it on keys that are kept or sent."""
        return self

    def hashes(self) -> np.ndarray[Any, Any]:
        """A uint64 for each record, from its part, row and child numbers, but not from the source's name."""
        keys = list(self)
        hashes = hash_rows(np.array([key.part for key in keys]), np.array([key.row for key in keys]))
        for depth in range(max((len(key.child) for key in keys), default=0)):
            deep = [i for i, key in enumerate(keys) if len(key.child) > depth]
            hashes[deep] = hash_with(hashes[deep], np.array([keys[i].child[depth] for i in deep]))
        return hashes

    def __iter__(self) -> Iterator[Key]:
        return map(self.__getitem__, range(len(self)))


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class RowKeys(Keys):
    """The keys of some rows of one file, or of a source without files.

    Args:
        source: The source's name, which is `context.name`.
        rows: The rows' numbers, as a range or an array of integers.
        epoch: The epoch in which they are read.
        file: The file's path.
        part: The file's place in the source's sorted list.
        lines: For a text file, each row's first line, from 1.

    Example:
        from pipeline.extend import RowKeys

        assert str(RowKeys("csv", range(5), file="a.csv")[2]) == "a.csv row 2"
    """

    source: str
    rows: Index
    epoch: int = 0
    file: str | None = None
    part: int = 0
    lines: Index | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: int) -> Key:
        line = None if self.lines is None else int(self.lines[i])
        return Key(self.source, int(self.rows[i]), self.epoch, self.file, self.part, (), line)

    def take(self, index: Index) -> Keys:
        """Some of the keys.

        Args:
            index: An array of integers, or an ascending range.
        """
        lines = None if self.lines is None else pick(self.lines, index)
        return RowKeys(self.source, pick(self.rows, index), self.epoch, self.file, self.part, lines)

    def hashes(self) -> np.ndarray[Any, Any]:
        """A uint64 for each record, from its part and row numbers."""
        return hash_rows(np.array([self.part]), self.rows)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class ChildKeys(Keys):
    """The keys of a `flat_map`'s output: item `i` is child number `children[i]` of `parents[i]`."""

    parents: Keys
    children: Index

    def __len__(self) -> int:
        return len(self.children)

    def __getitem__(self, i: int) -> Key:
        parent = self.parents[i]
        return dataclasses.replace(parent, child=(*parent.child, int(self.children[i])), members=None)

    def take(self, index: Index) -> Keys:
        return ChildKeys(self.parents.take(index), pick(self.children, index))

    def compact(self) -> Keys:
        return ChildKeys(self.parents.compact(), self.children)

    def hashes(self) -> np.ndarray[Any, Any]:
        return hash_with(self.parents.hashes(), self.children)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class BatchKeys(Keys):
    """The keys of batches: batch `i` holds `members[starts[i]:stops[i]]`. Padding has no keys."""

    members: Keys
    starts: Index
    stops: Index

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, i: int) -> Key:
        members = self.members.take(range(self.starts[i], self.stops[i]))
        return dataclasses.replace(members[0], members=members)

    def take(self, index: Index) -> Keys:
        return BatchKeys(self.members, pick(self.starts, index), pick(self.stops, index))

    def compact(self) -> Keys:
        if not len(self):
            return NO_KEYS
        sizes = as_array(self.stops) - as_array(self.starts)
        stops = np.cumsum(sizes)
        index = np.repeat(as_array(self.starts) - (stops - sizes), sizes) + np.arange(stops[-1])
        return BatchKeys(self.members.take(index).compact(), stops - sizes, stops)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class _JoinedKeys(Keys):
    """Keys from several `parts` laid end to end, which `index` picks from. Part `p` begins at `starts[p]`."""

    parts: Sequence[Keys]
    starts: Sequence[int]
    index: Index

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Key:
        at = int(self.index[i])
        part = bisect.bisect_right(self.starts, at) - 1
        return self.parts[part][at - self.starts[part]]

    def take(self, index: Index) -> Keys:
        return _JoinedKeys(self.parts, self.starts, pick(self.index, index))

    def compact(self) -> Keys:
        index = as_array(self.index)
        order = np.argsort(index)
        ascending = index[order]
        leaves: list[Keys] = []
        places = np.empty(len(index), np.int64)
        done = total = 0
        while done < len(index):
            part = bisect.bisect_right(self.starts, ascending[done]) - 1
            start = self.starts[part]
            stop = int(np.searchsorted(ascending, start + len(self.parts[part])))
            used = self.parts[part].take(ascending[done:stop] - start).compact()
            nested = used if isinstance(used, _JoinedKeys) else _JoinedKeys([used], [0], range(len(used)))
            places[order[done:stop]] = as_array(nested.index) + total
            leaves += nested.parts
            total += sum(map(len, nested.parts))
            done = stop
        return join_keys(leaves).take(places)

    def hashes(self) -> np.ndarray[Any, Any]:
        index = as_array(self.index)
        owners = np.searchsorted(self.starts, index, "right") - 1
        hashes = np.empty(len(index), np.uint64)
        for part in np.unique(owners).tolist():
            mine = owners == part
            hashes[mine] = self.parts[part].take(index[mine] - self.starts[part]).hashes()
        return hashes


NO_KEYS: Keys = RowKeys("", range(0))


def join_keys(parts: Sequence[Keys]) -> Keys:
    """The keys of `parts`, one after another."""
    parts = [part for part in parts if len(part)]
    if len(parts) < 2:
        return parts[0] if parts else NO_KEYS
    *starts, total = itertools.accumulate(map(len, parts), initial=0)
    return _JoinedKeys(parts, starts, range(total))
