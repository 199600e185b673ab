"""Records a source's files in a position, so that a run is never resumed over other data.

The files are cut into a few groups, which keeps a position small for any number of them. For each group it
holds a signature of the files' versions, which costs nothing to make, and a digest of their contents, which
is made only once a position is taken. A resume reads a group again only if its signature differs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.checkpoint.contents import Contents, DataChange
from pipeline.data.chunk import Stopped
from pipeline.definition.context import Context
from pipeline.errors import DataError, StageError
from pipeline.sources.filesystem.data_file import DataFile, RawFile
from pipeline.sources.filesystem.names import by_number, namesakes_apart, out_of_numeric_order
from pipeline.sources.filesystem.requests import Retries
from pipeline.sources.filesystem.versions import kept_by_a_move
from pipeline.storage.failures import is_lasting
from runners import ThreadRunner

_NAMED_FILES = 64
_GROUPS = 16
_BLOCK_BYTES = 4 << 20
# A save finishes the digests itself if what is left costs no more than reading this much from a local disk.
_QUICK_BYTES = 1 << 30
_QUICK_SECONDS = 10
_FILE_BYTES = 16 << 10
logger = logging.getLogger("pipeline")


def describe_files(files: Sequence[DataFile], context: Context, ordered: bool) -> dict[str, Any]:
    """The files' names, sizes and contents, in a form that stays the same when they are moved or copied.

    `ordered` says that the user has settled their order.
    """
    # The name of a local file depends on the working directory, but its path does not.
    paths = [file.name if file.filesystem else file.path for file in files]
    root = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - cut back to a folder, and URLs too
    facts: dict[str, Any] = {"number of files": len(files)}
    digest, separator = hashlib.blake2b(digest_size=8), ""
    for path, file in zip(paths, files, strict=True):
        if len(files) <= _NAMED_FILES:
            facts[f"size of {path[root:]}"] = file.size
        digest.update(f"{separator}{path[root:]}\0{file.size}".encode(errors="surrogateescape"))
        separator = "\0"
    facts["digest of the files' names and sizes"] = digest.hexdigest()
    if context.order_version == 1:
        facts["#sample"] = _sample(files)
    if not files[0].pipe:
        facts["#files"] = FileSet(files, context, ordered)
    return facts


def _sample(files: Sequence[DataFile]) -> str:
    """Return a checksum of up to eight byte ranges in each of up to eight local files.

    This is all that stored format 1 recorded of the files' contents.
    """
    chosen = files[:: -(-len(files) // 8)]
    checksum, stretch = 0, (2 << 20) // len(chosen) // 8
    for file in chosen:
        if file.filesystem is None and file.pipe is None and file.size:
            # The reader will meet the same failure, and report it.
            with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as stored:
                for start in range(0, file.size, max(stretch, file.size // 8)):
                    checksum = zlib.crc32(os.pread(stored.fileno(), stretch, start), checksum)
    return f"{checksum:08x}"


class _DigestProgress(NamedTuple):
    """The `digest` of a group's first `files` files, and of `offset` bytes of the next."""

    files: int = 0
    offset: int = 0
    digest: bytes = b""


class _FileGroup:
    """Consecutive files that share one signature and one digest."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self.files = files
        self.progress = _DigestProgress()

    @property
    def is_complete(self) -> bool:
        return self.progress.files == len(self.files)

    @functools.cached_property
    def signatures(self) -> tuple[bytes, bytes] | None:
        """Two hashes: of the files' versions, and of the part of those versions that survives moving a file.

        This is `None` if a file has no version.
        """
        versions = [file.version for file in self.files if isinstance(file.version, bytes | str)]
        if len(versions) < len(self.files):
            return None
        # A remote version may be only a time, which other files can share, so the URL is hashed too. A local
        # version includes the inode.
        urls = [file.name for file in self.files if file.filesystem]
        return _hash([*versions, *urls]), _hash(map(kept_by_a_move, versions))

    def cost(self, limit: int) -> int:
        """The cost of finishing the digest, in bytes read from a local disk. Counting stops at `limit`."""
        total = -self.progress.offset
        for place in range(self.progress.files, len(self.files)):
            file = self.files[place]
            size = file.size or 0
            total += 16 * size + (4 << 20) if file.filesystem else size + _FILE_BYTES
            if total > limit:
                break
        return total

    def steps(self, cancelled: Callable[[], bool]) -> Generator[_DigestProgress]:
        """Continue the digest, yielding after each block. It is safe in several threads at once."""
        done, offset, digest = self.progress
        while done < len(self.files):
            file = self.files[done]
            retries = Retries(file.retries.count, cancelled)
            with dataclasses.replace(file, retries=retries).open_stored() as stored:
                stored.seek(offset)
                while True:
                    retries.check()
                    block = _next_block(stored)
                    digest = hashlib.sha256(digest + hashlib.sha256(block).digest()).digest()[:12]
                    ended = len(block) < _BLOCK_BYTES
                    done, offset = (done + 1, 0) if ended else (done, offset + len(block))
                    self.progress = max(self.progress, reached := _DigestProgress(done, offset, digest))
                    yield reached
                    if ended:
                        break

    def name(self) -> str:
        first, last = self.files[0].name, self.files[-1].name
        return f'the file "{first}"' if len(self.files) == 1 else f'a file from "{first}" to "{last}"'


def _next_block(stored: RawFile) -> bytes:
    """Read the next block to digest.

    A permanent error, such as a denied permission, counts as the file's end.

    The run cannot read past that point either.
    """
    try:
        return stored.read(_BLOCK_BYTES)
    except DataError as error:
        if error.__cause__ and is_lasting(error.__cause__):
            return b""
        raise


def _hash(values: Iterable[bytes | str]) -> bytes:
    digest = hashlib.blake2b(digest_size=8)
    for value in values:
        digest.update(value if isinstance(value, bytes) else f"{value}\0".encode(errors="replace"))
    return digest.digest()


class FileSet(Contents):
    """The contents of a source's files, as a fact that a resume compares.

    `ordered` says that the user has chosen the files' order, so `zip` need not check it.
    """

    def __init__(self, files: Sequence[DataFile], context: Context, ordered: bool) -> None:
        self.files = files
        self._context = context
        self.ordered = ordered
        self._started = False
        self._patient = True

    @functools.cached_property
    def _groups(self) -> list[_FileGroup]:
        step = -(-len(self.files) // _GROUPS)
        return [_FileGroup(self.files[at : at + step]) for at in range(0, len(self.files), step)]

    def _is_quick(self) -> bool:
        if (
            sum(len(group.files) - group.progress.files for group in self._groups) * _FILE_BYTES
            > _QUICK_BYTES
        ):
            return False
        costs = itertools.accumulate(group.cost(_QUICK_BYTES) for group in self._groups)
        return all(cost <= _QUICK_BYTES for cost in costs)

    def prepare(self) -> None:
        coordinator = self._context.coordinator
        if self._started or coordinator.cancelled or self._is_quick():
            return
        self._started = True
        coordinator.start(ThreadRunner(self._digest_slowly, name=f"pipectl {self._context.name} digest"))

    def _digest_slowly(self) -> None:
        pause = Retries(0, lambda: self._context.coordinator.cancelled)
        with contextlib.suppress(Stopped):
            for group in self._groups:
                # A store's own checksums are enough, and a second download would cost time and money.
                if group.signatures and all(file.filesystem for file in group.files):
                    continue
                # The reader will meet the same failure, and report it.
                with (
                    contextlib.suppress(StageError),
                    contextlib.closing(group.steps(pause.cancelled)) as steps,
                ):
                    began = time.monotonic()
                    for _ in steps:
                        # Sleep for as long as the work took, so that the run has the disk half of the time.
                        if (worked := time.monotonic() - began) > 0.1:
                            pause.sleep(worked)
                            began = time.monotonic()

    def stored(self) -> list[Any]:
        if self._patient and self._is_quick():
            self._patient = False
            deadline = time.monotonic() + _QUICK_SECONDS
            for group in self._groups:
                with contextlib.suppress(Stopped, StageError):
                    for _ in group.steps(lambda: time.monotonic() > deadline):
                        pass
        self.prepare()
        return [[*(group.signatures or (None, None)), *group.progress] for group in self._groups]

    def change_since(self, stored: Any) -> DataChange | None:
        doubt = None
        for group, (signature, moved_signature, *progress) in zip(self._groups, stored, strict=True):
            known, signatures = _DigestProgress(*progress), group.signatures or (b"", b"")
            if signature == signatures[0]:
                group.progress = known
            elif not self._reaches(group, known):
                return DataChange(f"the contents of {group.name()} have changed", certain=True)
            elif not group.is_complete and moved_signature != signatures[1]:
                doubt = doubt or DataChange(
                    f"{group.name()} was written or copied since, and the run stopped before it had a "
                    "checksum of all its data to compare with",
                    certain=False,
                )
        return doubt

    def _reaches(self, group: _FileGroup, known: _DigestProgress) -> bool:
        """Whether reading the group from its start gives the digest that is `known`."""
        group.progress = reached = _DigestProgress()
        if known != reached and group.cost(_QUICK_BYTES // _GROUPS) > _QUICK_BYTES // _GROUPS:
            logger.info("reading %s, to see that it holds the same data as before", group.name())
        with contextlib.closing(group.steps(lambda: self._context.coordinator.cancelled)) as steps:
            while reached[:2] < known[:2]:
                self._context.check()
                reached = next(steps)
        return reached == known

    def signature(self) -> str:
        for group in self._groups:
            if group.signatures is None:
                for _ in group.steps(lambda: self._context.coordinator.cancelled):
                    self._context.check()
        return _hash(
            group.signatures[0] if group.signatures else group.progress.digest for group in self._groups
        ).hex()


class UnopenedFileSet(FileSet):
    """The files of a source that gives only their paths. It compares their versions, and never reads them."""

    def prepare(self) -> None:
        pass

    def stored(self) -> list[Any]:
        return [group.signatures and group.signatures[1] for group in self._groups]

    def change_since(self, stored: Any) -> DataChange | None:
        for group, was, now in zip(self._groups, stored, self.stored(), strict=True):
            if was != now:
                return DataChange(f"{group.name()} was written or copied since", certain=False)
        return None


def doubtful_order(identities: Sequence[Mapping[str, Any]]) -> tuple[str, str] | None:
    """Find two files in a `zip`, such as `10.png` and `2.png`, that sorting by name put out of numeric order.

    Returns `None` if there are none, if the user has chosen the order, or if the files of all the pipelines
    are out of order in the same way.
    """
    sets = list(map(_file_sets, identities))
    unsettled = (each.files for some in sets for each in some if not each.ordered)
    pair = next(
        filter(None, (out_of_numeric_order(file.name for file in files) for files in unsettled)), None
    )
    orders = ([_numeric_order(each.files) for each in some] for some in sets)
    return pair if pair and any(a != b for a, b in itertools.pairwise(orders)) else None


def unpaired_namesakes(identities: Sequence[Mapping[str, Any]]) -> tuple[str, str] | None:
    """Find two files with matching names that a `zip` would not pair, or return `None`.

    Files whose order the user has chosen are not checked.
    """
    lone = [some[0] for some in map(_file_sets, identities) if len(some) == 1]
    names = [[file.name for file in each.files] for each in lone if not each.ordered]
    return next(filter(None, itertools.starmap(namesakes_apart, itertools.pairwise(names))), None)


def _file_sets(identity: Mapping[str, Any]) -> list[FileSet]:
    return [fact for fact in identity.values() if isinstance(fact, FileSet)]


def _numeric_order(files: Sequence[DataFile]) -> list[int]:
    return sorted(range(len(files)), key=lambda i: by_number(files[i].name))
