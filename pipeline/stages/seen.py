"""The set of values that `unique` has seen. It holds a 128-bit digest of each, in at most 32 bytes."""

from __future__ import annotations

import datetime
import decimal
import enum
import hashlib
import numbers
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import numpy as np

from pipeline.checkpoint.logs import AppendLog
from pipeline.data import trees

DIGEST_BYTES = 16
VALUE_BYTES = 32
"""The most memory that a value takes: its digest, and up to four slots of the table."""
MOST_VALUES = 1 << 31

_LEAST_SLOTS = 1 << 10
_REBUILD_STEP = 1 << 18
_AS_THEY_ARE = frozenset({str, bytes, type(None)})
_SMALL = range(-(2**63), 2**64)


class SeenDigests:
    """A hash set whose digests lie in `log`, in the order in which they came.

    So any earlier state of the set is a prefix of the log. The table has each digest's number, from 1, and
    uses linear probing. Python's own set would take four times the memory.
    """

    def __init__(self, log: AppendLog) -> None:
        self.log = log
        self._rebuild()

    def __len__(self) -> int:
        return len(self.log.data) // DIGEST_BYTES

    def add(self, digests: Iterable[bytes | None], limit: int) -> bytearray:
        """Add digests, and return for each whether it was new. `None` is new, and is not added.

        It ends early at a new digest that would be one more than `limit`.
        """
        data, table, count = self.log.data, self._table, len(self)
        last = len(table) - 1
        are_new = bytearray()
        for digest in digests:
            if digest is None:
                are_new.append(True)
                continue
            slot = int.from_bytes(digest[:4], "little") & last
            while (number := table[slot]) and not data.startswith(digest, (number - 1) * DIGEST_BYTES):
                slot = (slot + 1) & last
            if not number:
                if count >= limit:
                    break
                data += digest
                table[slot] = count = count + 1
                if 2 * count > last + 1:
                    del table, self._table  # So that two tables are never held at once.
                    table = self._rebuild()
                    last = len(table) - 1
            are_new.append(not number)
        return are_new

    def _rebuild(self) -> memoryview:
        """Make a table that is at most half full."""
        count = len(self)
        table = np.zeros(max(_LEAST_SLOTS, 1 << (2 * count - 1).bit_length()), np.uint32)
        last = np.uint32(len(table) - 1)
        for start in range(0, count, _REBUILD_STEP):
            digests = self.log.data[start * DIGEST_BYTES : (start + _REBUILD_STEP) * DIGEST_BYTES]
            slots = np.frombuffer(digests, "<u4")[:: DIGEST_BYTES // 4] & last
            waiting = np.arange(start + 1, start + 1 + len(slots), dtype=np.uint32)
            while len(waiting):
                free = table[slots] == 0
                table[slots[free]] = waiting[free]
                left = table[slots] != waiting
                slots, waiting = (slots[left] + 1) & last, waiting[left]
        self._table = table.data
        return self._table


class Digester:
    """Digests values so that equal ones agree, whatever their types. Checkpoints store these digests."""

    def __init__(self) -> None:
        self._pack = msgpack.Packer(unicode_errors="surrogatepass").pack

    def __call__(self, value: Any) -> bytes:
        """Raises `TypeError` for a value whose equality cannot be told from its contents."""
        packed = self._pack(value if type(value) is str else self._plain(value))
        return hashlib.blake2b(packed, digest_size=DIGEST_BYTES).digest()

    def _plain(self, value: Any) -> Any:
        """The one msgpack value that stands for `value` and all that equal it."""
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and value in _SMALL):
            return value
        if isinstance(value, np.datetime64 | np.timedelta64):
            return self._time(value)
        if isinstance(value, enum.Enum):
            return self._plain(value.value)
        if isinstance(value, float | numbers.Real | decimal.Decimal | np.bool_):
            return _number(value)
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, list | tuple):
            return list(map(self._plain, value))
        if isinstance(value, set | frozenset):
            return _tagged("set", sorted(map(self, value)))
        if (fields := trees.children(value)) is not None:
            return _tagged("fields", sorted(self(pair) for pair in fields.items()))
        if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
            value = value.astimezone(datetime.UTC)
        if isinstance(value, datetime.date | datetime.time):
            return _tagged("time", value.isoformat())
        if isinstance(value, datetime.timedelta):
            return _tagged(
                "duration", [value.days, value.seconds, value.microseconds, getattr(value, "nanoseconds", 0)]
            )
        if isinstance(value, uuid.UUID):
            return _tagged("uuid", value.bytes)
        if isinstance(value, os.PathLike):
            return _tagged("path", os.fsencode(value))
        if hasattr(value, "__array__"):
            return self._array(np.asanyarray(value))
        raise TypeError(f"a {kind.__name__} cannot be compared")

    def _array(self, array: np.ndarray[Any, Any]) -> Any:
        if array.dtype.kind in "iu":
            return array.tolist()
        if array.dtype.kind in "Mm":
            return list(map(self._plain, array)) if array.ndim else self._time(array[()])
        return self._plain(array.tolist())

    def _time(self, value: Any) -> Any:
        for form in (value, value.astype(f"{value.dtype.kind}8[us]")):
            if np.isnat(form) or (form == value and type(form.item()) is not int):
                return self._plain(form.item())
        return _tagged("time", str(value))


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    try:
        top, bottom = value.as_integer_ratio()
    except (OverflowError, ValueError):
        return _tagged("number", str(float(value)))
    if bottom == 1 and top in _SMALL:
        return top
    if bottom != 1 and (type(value) is float or (abs(value) < 2**53 and float(value) == value)):
        return float(value)
    return _tagged("number", f"{top:x}/{bottom:x}")


def _tagged(tag: str, contents: Any) -> Mapping[str, Any]:
    """No other value becomes a dict, so this equals only one with the same tag."""
    return {tag: contents}
