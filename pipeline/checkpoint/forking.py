"""A fork is a new run folder that begins with a copy of another run's checkpoint, and then resumes from it.

The copy is committed last, so a folder without a checkpoint is forked again, and one with any is resumed.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pipeline.checkpoint.address import Address
from pipeline.checkpoint.resharding import Record
from pipeline.checkpoint.store import FileSum, RunFolder, reading
from pipeline.definition.nodes import Definition
from pipeline.errors import CheckpointError
from pipeline.storage.bucket import in_parallel
from pipeline.storage.paths import AnyPath, Location, locate

_CARRIED = ("events", "rejected.jsonl", "dropped.jsonl", "segments", "seen", "files")
"""What a resume reads of each host's folder, beside the checkpoint."""

_BLOCK_BYTES = 4 << 20
_START_FROM = "start_from"


class Fork:
    """The checkpoint of the run `parent` that a new run starts from. Only its record has been read.

    Attributes:
        record: The record of the copy. Its sinks start empty, and its changes end with the fork itself.
    """

    def __init__(self, address: Address, redact: Callable[[str], str]) -> None:
        self.parent = RunFolder.existing(address)
        self._checkpoint = self.parent.chosen()
        step, run = self._checkpoint.step, redact(str(address.folder))
        self.name = f"{address.folder}@{step}"
        change = {"step": step, "change": f"started from {run}@{step}", _START_FROM: run}
        self.record = _forked(self._checkpoint.record, change)

    def refuse_taken_output(self, definition: Definition, shards: Sequence[tuple[int, int]]) -> None:
        """Raise `DefinitionError` if a sink would replace rows that are there, such as the parent's."""
        for sink in (sink for stage in definition.stages for sink in getattr(stage, "sinks", ())):
            if taken := next(filter(None, map(sink.taken_output, shards)), None):
                raise sink.refuse(
                    f"{taken} holds the output of another run, and one that starts from {self.name} writes "
                    "only the rows after that; give it a path of its own",
                    "path",
                )

    def copy_to(self, folder: RunFolder) -> None:
        """Make the first checkpoint of `folder`, which must be locked. The parent is only read."""
        if folder.checkpoint_folders():
            raise CheckpointError(f"{folder.path} already holds a checkpoint; give a new run folder")
        # A run whose checkpoint number 1 is damaged goes back to the start, which a fork must not do.
        draft = folder.new_draft(first=2)
        with folder.saving(draft):
            self._copy_logs(folder.path)
            names = list(self._checkpoint.record["files"])
            sums = in_parallel(functools.partial(self._copy_checked, folder.draft(draft)), names)
        folder.commit(draft, self.record, dict(zip(names, sums, strict=True)), keep=1)

    def _copy_checked(self, draft: Location, name: str) -> FileSum:
        checkpoint = self._checkpoint
        with reading(checkpoint.folder):
            (checkpoint.folder / name).size()
        copied = _copy(checkpoint.folder, draft, name)
        if copied.checksum != checkpoint.record["files"][name]:
            raise checkpoint.corrupt(name)
        return copied

    def _copy_logs(self, target: Location) -> None:
        """Copy the logs whole. A resume cuts the lists back to its checkpoint, and hides later events."""
        source = self.parent.path
        hosts = ["", *(f"hosts/{name}/" for name in (source / "hosts").names() if name.isdigit())]
        names = []
        for entry in (host + name for host in hosts for name in _CARRIED):
            inside = [f"{entry}/{name}" for name in (source / entry).sizes()]
            names += [entry] if (source / entry).is_file() else inside

        def copy(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # The parent may still be running.
                _copy(source, target, name)

        in_parallel(copy, names)


def find_fork(
    start_from: AnyPath | None, folder: RunFolder, newest: Record | None, redact: Callable[[str], str]
) -> Fork | None:
    """The fork that a run in `folder`, whose `newest` record is given, still has to make."""
    own = Address.of(folder.path)
    if own.at is not None and RunFolder(own.folder).checkpoint_folders():
        raise CheckpointError(
            f"{own} is a checkpoint, not a run folder; to go on from it, give it as start_from (--from), "
            "with a new run folder"
        )
    if start_from is None:
        return None
    if newest is None:
        return Fork(Address.of(start_from), redact)
    _require_fork_of(Address.of(start_from), folder, newest, redact)
    return None


def _require_fork_of(
    address: Address, folder: RunFolder, record: Record, redact: Callable[[str], str]
) -> None:
    """Raise `CheckpointError` unless `folder`, whose newest record is given, was started from `address`."""
    forks = [each for each in record.get("changes", ()) if _START_FROM in each]
    if not forks:
        found = "a run that was not started from another"
    else:
        run, step = forks[-1][_START_FROM], forks[-1]["step"]
        is_same = run == redact(str(address.folder)) or _is_same_place(run, address.folder)
        if is_same and address.at in (None, "best", step):
            return
        found = f"a run that was started from {run}@{step}"
    raise CheckpointError(
        f"{folder.path} already holds {found}, so it cannot start from {address}. Give a new run folder, or "
        "leave out start_from (--from) to resume this one."
    )


def _is_same_place(text: str, folder: Location) -> bool:
    return "${" not in text and locate(text, "a run folder").resolve() == folder.resolve()


def _forked(record: Mapping[str, Any], change: Mapping[str, Any]) -> Record:
    own = {"sinks": None, "finished": False, "changes": [*record.get("changes", ()), change]}
    hosts = {"hosts": [_forked(each, change) for each in record["hosts"]]} if "hosts" in record else {}
    return {**record, **own, **hosts}


def _copy(source: Location, target: Location, name: str) -> FileSum:
    if ".." in name.split("/") or name.startswith("/"):
        raise CheckpointError(f"{source} has a file whose name leads out of it: {name}")
    size = checksum = 0
    with (source / name).open("rb") as reader, (target / name).replacing(durable=True) as writer:
        while block := reader.read(_BLOCK_BYTES):
            writer.write(block)
            size += len(block)
            checksum = zlib.crc32(block, checksum)
    return FileSum(size, checksum)
