"""Records that were set aside or dropped are counted once each here, and listed in the run's folder.

A stage notes a record in `LostRecords`, which travel in its positions. It is counted and listed once such a
position is consumed, so read-ahead counts for nothing, and a checkpoint has exactly the records before it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pipeline.checkpoint.declarations import stored_declaration
from pipeline.data.keys import Key, record_digest, records_in
from pipeline.data.position import LostRecords
from pipeline.definition.nodes import Source
from pipeline.engine.kept import KeptRecords
from pipeline.errors import CheckpointError, StageError
from pipeline.storage.atomic import sync
from pipeline.storage.bucket import BucketPath
from pipeline.storage.commit_log import TakenOver
from pipeline.storage.paths import Location
from pipeline.storage.segments import Segments
from pipeline.storage.temporary import temporary_folder

FORMAT = 1
POSITION_RECORDS = 1000
"""How many lost records a position names for a stage with no limit on errors. Older ones are only counted."""

_LOGGED = 3
_SMALL_BYTES = 4 << 20
logger = logging.getLogger("pipeline")

Fate = Literal["rejected", "dropped"]


class _ListedRecord(NamedTuple):
    """One lost record. One that is `held` is still in its stage's position, so a longer run gets it back."""

    fate: Fate
    stage: str
    digest: str
    key: Key | None
    message: str
    where: str | None
    held: bool = False
    extra: Mapping[str, Any] | None = None
    """Further fields of its line, for `sources.rejected`."""


class _RecordList:
    """A run's rejected records, or its dropped ones, with the file that lists them.

    `records` holds each stage's digests, in the order in which they were counted.
    """

    def __init__(self) -> None:
        self.records: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.forgotten: dict[str, int] = {}
        """For each stage, how many more records a position counted but did not name."""
        self.path: Path | None = None
        self.lines = 0
        self.unwritten: collections.deque[bytes] = collections.deque()
        self._size = 0

    def open(self, path: Path, keep: int | None) -> None:
        """Load the first `keep` lines of `path`, and remove the rest, whose records will be read again."""
        self.path = path
        if keep == 0:
            path.unlink(missing_ok=True)
        if not path.exists():
            return
        with path.open("r+b") as file:
            for line in itertools.islice(file, keep):
                if not line.endswith(b"\n"):
                    break
                self.lines += 1
                self._size += len(line)
                try:
                    entry = json.loads(line)
                    self.records[entry["stage"]][entry["id"]] = None
                except (ValueError, KeyError, TypeError):
                    raise CheckpointError(f"{path} line {self.lines} is not a {path.stem} record") from None
            file.truncate(self._size)

    def write(self) -> None:
        """Append the unwritten lines to the file.

        If that fails, as on a full disk, the file stays as it was and the lines wait for the next try.
        """
        lines = list(self.unwritten.copy())
        if not lines or self.path is None:
            return
        try:
            with self.path.open("ab") as file:
                file.writelines(lines)
        except OSError:
            if self.path.exists():
                os.truncate(self.path, self._size)
            raise
        for _ in lines:
            self._size += len(self.unwritten.popleft())

    def make_durable(self, last: bool) -> None:
        if self.lines and self.path is not None and self.path.exists():
            sync(self.path)

    def close(self) -> None:
        pass


class _BucketRecordList(_RecordList):
    """A list whose file is temporary, and is saved as `segments`. `shown` is a copy of it, for readers."""

    def __init__(self, shown: BucketPath, check_owner: Callable[[], None]) -> None:
        super().__init__()
        self._shown = shown
        self._shown_size = 0
        self._check_owner = check_owner
        self._cleanup = contextlib.ExitStack()
        self.segments = Segments(shown.with_name("segments") / shown.name)

    def fetch(self, state: Any, keep: int | None) -> None:
        """Load the first `keep` lines of the segments in `state`, or without any, of the copy."""
        path = self._cleanup.enter_context(temporary_folder()) / self._shown.name
        with path.open("wb") as file, contextlib.suppress(FileNotFoundError):
            if state:
                self.segments.fetch(state, file)
            elif keep != 0:
                self._shown.download(file)
        self.open(path, keep)
        if state:
            self.segments.follow(state, self._size)
        self._show()

    def make_durable(self, last: bool) -> None:
        if self.path is not None and self._size:
            self.segments.save(self.path)
        # The copy is sent whole, so a long one is renewed only once it has grown by a quarter.
        shown = self._shown_size
        if self._size > shown and (last or self._size < _SMALL_BYTES or self._size > 1.25 * shown):
            self._show()

    def _show(self) -> None:
        with contextlib.suppress(TakenOver):
            self._check_owner()
            if self.path is not None and self._size:
                self._shown.upload(self.path)
            else:
                self._shown.unlink(missing_ok=True)
            self._shown_size = self._size

    def close(self) -> None:
        self._cleanup.close()


class RejectedRecords:
    """Counts and lists a run's lost records, and holds each stage to its `max_errors`.

    It keeps a short digest of each record, so that epochs and resumes count it once. Any thread may call it.
    """

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._listings: dict[Fate, _RecordList] = {"rejected": _RecordList(), "dropped": _RecordList()}
        self._charged: dict[tuple[str, int | None], set[str]] = {}
        """For each stage with a limit, in each lane, the records that count against it, consumed or not."""
        self._charged_before: dict[tuple[str, int | None], set[str]] = {}
        """Those that a lane was charged for in earlier runs. Another host may have counted them."""
        self._inherited: dict[int, dict[str, Any]] = {}
        self._pending: set[tuple[str, str]] = set()
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._salt = b""
        self._held: list[_ListedRecord] = []
        self.renews_limits = False
        """Whether `max_errors` counts only the records since the run last finished."""
        self.sources: dict[str, Source] = {}
        """The sources that can be read again, by name. The records of the others are `kept`."""
        self.kept: dict[str, KeptRecords] = {}

    @property
    def pending(self) -> bool:
        """Whether a stage has noted a record that is not counted yet."""
        return bool(self._pending)

    def never_repeats(self) -> None:
        """Treat every record as new. A live source numbers its rows from 0 in each run, yet repeats none."""
        self._salt = os.urandom(8)

    def use_folder(
        self, folder: Location, lines: Mapping[str, int] | None, stored: Any, check_owner: Callable[[], None]
    ) -> None:
        """Start listing records in the files of `folder`. Call `close` in the end.

        `lines` says how many lines of each file to keep, as a checkpoint counted them. `None` keeps them all.
        `stored` is that checkpoint's "listed_in", which a folder in a bucket needs.
        """
        for fate in self._listings:
            path, keep = folder / f"{fate}.jsonl", None if lines is None else lines.get(fate, 0)
            if isinstance(path, BucketPath):
                listing = self._listings[fate] = _BucketRecordList(path, check_owner)
                listing.fetch(stored and stored[fate], keep)
            else:
                self._listings[fate].open(path, keep)

    def inherit(self, host: int, records: RejectedRecords) -> None:
        """Count the `records` in the folder of a host that the run no longer has. Its files stay there."""
        self._inherited[host] = records._lists()
        for fate, listing in records._listings.items():
            for stage, digests in listing.records.items():
                self._listings[fate].records[stage].update(digests)

    def close(self) -> None:
        for listing in self._listings.values():
            listing.close()

    def reject(self, error: StageError, limit: int | str, lane: int | None = None) -> list[Any] | None:
        """Count the error's records against the stage's `limit`, and return their `LostRecords` entries.

        Returns `None` if they would exceed the limit. Each `lane` has that limit to itself.
        """
        if limit == 0:
            return None
        stage = error.stage or ""
        entries = []
        for key in records_in(error.key) if error.key else [None]:
            digest = self._digest(key.record if key else error.message)
            extra = self._to_find_again(key, error) if key else None
            entries.append(
                _ListedRecord("rejected", stage, digest, key, error.message, error.where, False, extra)
            )
        with self._lock:
            if isinstance(limit, int):
                listing = self._listings["rejected"]
                before = (
                    listing.records[stage] if lane is None else self._charged_before.get((stage, lane), ())
                )
                charged = self._charged.setdefault((stage, lane), set(before))
                new = {entry.digest for entry in entries} - charged
                forgotten = listing.forgotten.get(stage, 0) if lane is None else 0
                if new and len(charged) + len(new) + forgotten > limit:
                    return None
                charged |= new
                entries = [entry for entry in entries if entry.digest not in before]
            return self._uncounted(entries)

    def drop(self, stage: str, keys: Iterable[Key], reason: str, held: bool) -> list[Any]:
        """Return the `LostRecords` entries for dropped records. A record counts again in each epoch."""
        entries = []
        for key in itertools.chain.from_iterable(map(records_in, keys)):
            digest = self._digest((key.epoch, *key.record))
            entries.append(_ListedRecord("dropped", stage, digest, key, reason, None, held))
        with self._lock:
            return self._uncounted(entries)

    def _digest(self, identity: object) -> str:
        return record_digest(identity, self._salt)

    def _to_find_again(self, key: Key, error: StageError) -> dict[str, Any]:
        fields: dict[str, Any] = {"part": key.part}
        if (kept := self.kept.get(key.source)) is not None:
            digest = self._digest((key.source, key.part, key.row))
            fields["kept"] = {"id": digest, "live": kept.live, "record": kept.encoded(key)}
        elif until := getattr(error, "until", None):
            fields["until"] = until
        return fields

    def _uncounted(self, entries: list[_ListedRecord]) -> list[_ListedRecord]:
        entries = [
            each for each in entries if each.digest not in self._listings[each.fate].records[each.stage]
        ]
        self._pending.update((entry.stage, entry.digest) for entry in entries)
        return entries

    def count_losses(self, losses: Iterable[LostRecords]) -> None:
        """Count and list `losses`, which have been consumed, and all the losses before them."""
        with self._lock:
            found = _take_entries(losses)
            self._held += [entry for entry in found if entry.held]
            found = [entry for entry in found if not entry.held]
            counted = [(entry, count) for entry in found if (count := self._count(entry))]
        for entry, count in counted:
            if entry.fate == "rejected":
                error = StageError(entry.message, stage=entry.stage, key=entry.key, where=entry.where)
                logger.log(logging.WARNING if count <= _LOGGED else logging.DEBUG, "set aside: %s", error)

    def count_held(self) -> None:
        """Count the drops that a resume could still use, such as a short last batch.

        Call it only after the last checkpoint.
        """
        with self._lock:
            for entry in self._held:
                self._count(entry)

    def _count(self, entry: _ListedRecord) -> int:
        """Count a record, and return its number among its stage's, or 0 if it was counted before."""
        listing = self._listings[entry.fate]
        records = listing.records[entry.stage]
        self._pending.discard((entry.stage, entry.digest))
        if entry.digest in records:
            return 0
        records[entry.digest] = None
        if listing.path is not None:
            listing.unwritten.append(self._line(entry))
            listing.lines += 1
        return len(records)

    def _line(self, entry: _ListedRecord) -> bytes:
        key = entry.key
        place = key and key.as_dict() | {"file": key.file and self._redact(key.file)}
        fields = {"format": FORMAT, "id": entry.digest, "stage": entry.stage, "key": place}
        fields["error" if entry.fate == "rejected" else "reason"] = self._redact(entry.message)
        return json.dumps({**fields, **(entry.extra or {})}).encode() + b"\n"

    def write(self, *, durable: bool = False, last: bool = False) -> None:
        """Bring the files up to date. They must be `durable` for a checkpoint, and the `last` time."""
        with self._writing:
            for listing in self._listings.values():
                listing.write()
                if durable:
                    listing.make_durable(last)

    def count(self, stage: str, fate: Fate = "rejected") -> int:
        listing = self._listings[fate]
        return len(listing.records.get(stage, ())) + listing.forgotten.get(stage, 0)

    def total(self, fate: Fate = "rejected") -> int:
        """The count of all stages, those of a pipeline that has been removed from a mix included."""
        listing = self._listings[fate]
        return sum(self.count(stage, fate) for stage in {*list(listing.records), *listing.forgotten})

    def identities(self) -> list[str]:
        """A text for each record that was set aside, which is the same on any host that meets it."""
        with self._lock:
            records = self._listings["rejected"].records
            return [f"{digest} {stage}" for stage, digests in records.items() for digest in digests]

    def for_checkpoint(self) -> dict[str, Any]:
        """Return a checkpoint's entries: each file's line count, and the records that count to a limit."""
        with self._lock:
            rejected = self._listings["rejected"].records
            limited = sorted(stage for stage, lane in self._charged if lane is None)
            entries: dict[str, Any] = {"charged": self._lane_charges(), "inherited": self._inherited}
            if any(rejected.values()):
                entries["sources"] = {
                    n: stored_declaration(each, self._redact) for n, each in self.sources.items()
                }
            return {
                **self._lists(),
                "rejected": {
                    stage: [each for each in rejected[stage] if each in self._charged[stage, None]]
                    for stage in limited
                },
                **{name: value for name, value in entries.items() if value},
            }

    def _lists(self) -> dict[str, Any]:
        segments = {
            fate: listing.segments.state
            for fate, listing in self._listings.items()
            if isinstance(listing, _BucketRecordList)
        }
        lines = {fate: listing.lines for fate, listing in self._listings.items()}
        return {"listed": lines, **({"listed_in": segments} if segments else {})}

    def _lane_charges(self) -> dict[int, dict[str, list[str]]]:
        """By lane and stage, the consumed records that count against a limit."""
        counted = self._listings["rejected"].records
        charges: dict[int, dict[str, list[str]]] = {}
        for stage, lane in {**self._charged_before, **self._charged}:
            digests = {each for each in self._charged.get((stage, lane), ()) if each in counted[stage]}
            if lane is not None and (digests := digests.union(self._charged_before.get((stage, lane), ()))):
                charges.setdefault(lane, {})[stage] = sorted(digests)
        return charges

    def for_position(self) -> dict[str, Any]:
        """Return a position's entries. They name the newest lost records, since a position has no files."""
        state: dict[str, Any] = {"forgotten": {}}
        with self._lock:
            state["charged"] = self._lane_charges()
            for fate, listing in self._listings.items():
                state[fate] = {}
                for stage, records in listing.records.items():
                    most = None if (stage, None) in self._charged else POSITION_RECORDS
                    if kept := list(itertools.islice(reversed(records), most)):
                        state[fate][stage] = kept[::-1]
                    if more := self.count(stage, fate) - len(kept):
                        state["forgotten"].setdefault(fate, {})[stage] = more
        return {name: value for name, value in state.items() if value or name == "rejected"}

    def restore(self, record: Mapping[str, Any]) -> None:
        """Load the lost records that a position or a checkpoint stored."""
        for lane, stages in record.get("charged", {}).items():
            self._charged_before |= {(stage, lane): set(digests) for stage, digests in stages.items()}
        for fate, listing in self._listings.items():
            listing.forgotten = record.get("forgotten", {}).get(fate, {})
            for stage, digests in record.get(fate, {}).items():
                listing.records[stage].update(dict.fromkeys(digests))
        for stage in self._listings["rejected"].records if self.renews_limits else ():
            self._charged[stage, None] = set(
                () if record.get("finished") else record["rejected"].get(stage, ())
            )


def _take_entries(losses: Iterable[LostRecords]) -> list[_ListedRecord]:
    """Empty `losses` and all the losses before them, and return their entries, oldest first."""
    found: list[_ListedRecord] = []
    beyond: list[LostRecords] = []
    waiting = list(losses)
    while waiting:
        loss = waiting.pop()
        found += reversed(loss.entries)
        (beyond if loss.beyond else waiting).extend(loss.earlier)
        loss.entries, loss.earlier = (), ()
    # The losses up to the position are empty by now, so these are the ones past it.
    later = _take_entries(beyond) if beyond else []
    return found[::-1] + [entry._replace(held=entry.fate == "dropped") for entry in later]
