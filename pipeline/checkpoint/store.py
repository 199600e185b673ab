"""The checkpoint store: the layout of a run folder, and how checkpoints are added to it and found in it.

A run folder holds:

    lock                         held by the run that writes here
    checkpoints/000001/          appears whole or not at all; the highest number is the newest
        checkpoint.msgpack       the record: position, identity, sinks' states, checksums of the other files
        model/                   the weights, if the pipeline trains
    checkpoints/.000002/         being written or removed
    checkpoints/000003.damaged/  set aside by a resume
    positions/                   the positions of a run that trains, which outlast its checkpoints
    summary.json                 how the last run ended
    events/                      the event log
    hosts/1/                     the logs of a host other than host 0

The statistics, the tracer and the lists of rejected records each keep files of their own beside these. In a
bucket, `log/` takes the place of the lock and says which checkpoints there are: see `catalog`.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from pipeline.checkpoint.address import Address
from pipeline.checkpoint.catalog import CHECKPOINTS, LOCK, Catalog, catalog_of, number_of
from pipeline.checkpoint.record import Damaged, pack, unpack
from pipeline.checkpoint.retention import Score, Standing, best_by_goal, outdated
from pipeline.errors import CheckpointError, PipelineWarning
from pipeline.storage.bucket import in_parallel
from pipeline.storage.commit_log import TakenOver
from pipeline.storage.paths import AnyPath, Location, locate

_RECORD = "checkpoint.msgpack"
_STEPS_SHOWN = 20
WEIGHTS = "model"
T = TypeVar("T")
logger = logging.getLogger("pipeline")


class FileSum(NamedTuple):
    """The size of one of a checkpoint's files, and the `zlib.crc32` of its bytes."""

    size: int
    checksum: int


class Checkpoint(NamedTuple):
    """A checkpoint's folder, and the record that was read from it."""

    folder: Location
    record: dict[str, Any]

    @classmethod
    def load(cls, folder: AnyPath, verify: Callable[[Checkpoint], None] | None = None) -> Checkpoint:
        """Read the record and `verify` the other files, by default all. Raises `Damaged`."""
        folder = locate(folder, "a checkpoint")
        with reading(folder):
            checkpoint = cls(folder, _read_record(folder))
            (verify or cls.verify)(checkpoint)
        return checkpoint

    def verify(self, read_later: Collection[str] = ()) -> None:
        """Raise `Damaged` if a file is missing or has changed. Those in `read_later` are only listed."""
        found = self.folder.sizes() if read_later else {}

        def check(name: str) -> None:
            if name in read_later and found.get(name) == self.record["sizes"][name]:
                return
            if _file_sum(self.folder / name).checksum != self.record["files"][name]:
                raise self.corrupt(name)

        with reading(self.folder):
            in_parallel(check, self.record["files"])

    def corrupt(self, name: str) -> Damaged:
        return Damaged(f"the checkpoint {self.folder} is corrupt: {name} is not as it was written")

    @property
    def has_weights(self) -> bool:
        return self.record["model"] is not None

    @property
    def weights(self) -> tuple[Location, Any]:
        """The folder that the weights were saved into, and the description that saving them returned."""
        return self.folder / WEIGHTS, self.record["model"]

    @property
    def weights_checksum(self) -> int:
        return zlib.crc32(repr(sorted(self.record["files"].items())).encode())

    @property
    def step(self) -> int:
        """The steps taken, or for a pipeline that does not train, the items that host 0 had put out."""
        if "step" in self.record:
            return int(self.record["step"])
        # The first release did not store it. The train stage is the one that has `steps`.
        counts, identity = self.record["position"].get("#", {}), self.record["identity"]
        steps = [count for name, count in counts.items() if f"{name}.steps.limit" in identity]
        return int(steps[0] if steps else counts.get(identity["stages"][-1].rpartition(" (")[0], 0))


class RunFolder:
    """A run's folder, on a disk or in a bucket. Anyone may read it; a run that has it `locked` may change it.

    A checkpoint is added in three steps. The run that has the lock calls `new_draft`, any host writes files
    into `draft(name)`, and the first calls `commit` or `discard`. There is one draft at a time.

    If it is opened as `RUN@STEP` or `RUN@best`, readers get that checkpoint in place of the newest.
    """

    def __init__(self, path: AnyPath, at: int | Literal["best"] | None = None) -> None:
        self.path = locate(path, "a run folder")
        self.at = at
        self._standings: dict[str, Standing] = {}
        self.events = self.path / "events"
        self._checkpoints = self.path / CHECKPOINTS

    @functools.cached_property
    def _catalog(self) -> Catalog:
        return catalog_of(self.path)

    @classmethod
    def existing(cls, path: AnyPath | Address) -> RunFolder:
        """Open a folder to read. `path` may end with `@STEP` or `@best`."""
        folder = cls(*(path if isinstance(path, Address) else Address.of(path)))
        with folder._using():
            if not folder.path.is_dir():
                raise CheckpointError(f"the run folder {folder.path} does not exist{_address_hint(folder)}")
        return folder

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"the run folder {self.path} cannot be used: {error}") from None

    def of_host(self, index: int) -> RunFolder:
        """Return the folder for the logs of host `index`. For host 0, that is this folder itself."""
        return RunFolder(self.path / "hosts" / str(index)) if index else self

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's one writer during the block. Unfinished checkpoints are removed.

        On a disk, a second run is refused. In a bucket it takes over, and this one then gets `TakenOver`.
        """
        with contextlib.ExitStack() as lock:
            with self._using():
                lock.enter_context(self._catalog.locked())
            yield

    def owner(self) -> Any:
        """A msgpack value that stands for the run that has, or last had, the folder locked."""
        return self._catalog.owner()

    def follow(self, owner: Any) -> bool:
        """On another host than the one with the lock: whether this is the folder that `owner` has locked."""
        with self._using():
            return self._catalog.follow(owner)

    def check_owner(self) -> None:
        """Raise `TakenOver` if another run has taken the folder over, or `OSError` if that cannot be told."""
        self._catalog.check()

    @property
    def attempt(self) -> int | None:
        """This run's number among those that have locked the folder, or `None` if they cannot overlap."""
        return self._catalog.attempt

    def reserve_stamp(self, earliest: int) -> int:
        """Return a stamp for this attempt's event files that is later than those of all earlier attempts."""
        with self._using():
            return self._catalog.reserve_stamp(earliest)

    def checkpoint_folders(self) -> list[Location]:
        """Return the checkpoints' folders, oldest first, whether they are intact or not."""
        with self._using():
            return [self._checkpoints / name for name in self._catalog.names()]

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints whose records can be read, oldest first. No other file is checked."""

        def load(folder: Location) -> Checkpoint | None:
            with self._using(), contextlib.suppress(Damaged):
                return Checkpoint.load(folder, lambda _: None)
            return None

        return [each for each in in_parallel(load, self.checkpoint_folders()) if each is not None]

    def _addressed(self) -> list[Location]:
        """The folders of the checkpoints that `at` names, oldest first. A step may have been saved twice."""
        if self.at is None:
            return self.checkpoint_folders()
        checkpoints = self.checkpoints()
        step = self._best_step(checkpoints) if self.at == "best" else self.at
        if folders := [each.folder for each in checkpoints if each.step == step]:
            return folders
        raise CheckpointError(f"{self.path} has no checkpoint at step {step}; {_steps_of(checkpoints, step)}")

    def _best_step(self, checkpoints: list[Checkpoint]) -> int:
        named = {each.folder.name: each for each in checkpoints}
        if best := best_by_goal({name: Standing.of(each.record) for name, each in named.items()}):
            return named[best.popitem()[1]].step
        raise CheckpointError(
            f"{self.path} has no best checkpoint, which a run keeps if checkpoint has an option such as "
            f'best: "min eval/loss"; {_steps_of(checkpoints, math.inf)}'
        )

    def address_before(self, step: int) -> str | None:
        """The `RUN@STEP` of the latest checkpoint before `step`, if there is one."""
        steps = [each.step for each in self.checkpoints() if each.step < step]
        return str(Address(self.path, max(steps))) if steps else None

    def chosen(self) -> Checkpoint:
        """The checkpoint that `at` names, or else the newest. Only its record is read."""
        if (checkpoint := self.newest(lambda _: None)) is None:
            raise CheckpointError(f"{self.path} holds no checkpoint")
        return checkpoint

    def checkpoint_named(self, name: str, record: dict[str, Any]) -> Checkpoint:
        """The checkpoint that another host has found and checked."""
        return Checkpoint(self._checkpoints / name, record)

    def newest_record(self) -> dict[str, Any] | None:
        """The newest record that can be read. It is quick, since no other file is checked."""
        for folder in reversed(self._addressed()):
            with self._using(), contextlib.suppress(CheckpointError, FileNotFoundError, NotADirectoryError):
                return _read_record(folder)
        return None

    def newest(self, verify: Callable[[Checkpoint], None] | None = None) -> Checkpoint | None:
        """The newest checkpoint that passes `verify`, with a warning for each that does not."""
        return next(self._intact(self._addressed(), _warn_of_damage, verify), None)

    def trained(self) -> Iterator[Checkpoint]:
        """Yield the checkpoints that have weights, newest first, and then raise `CheckpointError`.

        Only their records are read: see `load_newest`. `path` may also be one checkpoint's folder.
        """
        with self._using():
            is_one = self.at is None and (self.path / _RECORD).exists()
        folders = [self.path] if is_one else self._addressed()
        checkpoints = self._intact(folders, _warn_of_damage, lambda _: None)
        yield from (each for each in checkpoints if each.has_weights)
        intact = "" if self.at is None else f" that is intact at @{self.at}"
        raise CheckpointError(f"{self.path} holds no checkpoint of a trained model{intact}")

    def recover(self, verify: Callable[[Checkpoint], None] | None = None) -> Checkpoint | None:
        """Return the newest checkpoint that passes `verify`, and set aside any newer, damaged ones."""
        folders = self.checkpoint_folders()
        damaged: dict[Location, Damaged] = {}
        checkpoint = next(self._intact(folders, damaged.__setitem__, verify), None)
        # Older checkpoints have been removed, so starting over would silently lose the work that they held.
        if damaged and checkpoint is None and number_of(folders[0].name) > 1:
            raise CheckpointError(f"no checkpoint in {self._checkpoints} is intact: {damaged[folders[-1]]}")
        instead = f"checkpoint {checkpoint.folder.name}" if checkpoint else "the start"
        for folder, fault in damaged.items():
            warnings.warn(f"{fault}; going back to {instead}", PipelineWarning, stacklevel=1)
            with self._using():
                self._catalog.set_aside(folder.name)
        return checkpoint

    def _intact(
        self,
        folders: list[Location],
        on_damaged: Callable[[Location, Damaged], None],
        verify: Callable[[Checkpoint], None] | None = None,
    ) -> Iterator[Checkpoint]:
        """The intact checkpoints among `folders`, newest first."""
        for folder in reversed(folders):
            try:
                with self._using():
                    checkpoint = Checkpoint.load(folder, verify)
            except Damaged as fault:
                on_damaged(folder, fault)
            else:
                yield checkpoint

    def new_draft(self, first: int = 1) -> str:
        """Begin the next checkpoint, and return the name of its draft. Their numbers begin at `first`."""
        with self.saving():
            earlier = self._catalog.names()
            return self._catalog.new_draft(number_of(earlier[-1]) + 1 if earlier else first)

    def draft(self, name: str) -> Location:
        """The folder of a draft, on any host. The weights go into `WEIGHTS` there."""
        return self._checkpoints / name

    def commit(self, draft: str, record: Mapping[str, Any], files: Mapping[str, FileSum], keep: int) -> None:
        """Make a draft the newest checkpoint, then remove the `outdated` ones beyond the newest `keep`.

        `files` describes each file of the draft, by its path there; none is read again. `record["model"]`
        describes the weights, if there are any. A failure leaves the other checkpoints intact.
        """
        sums = {
            "files": {name: checksum for name, (_, checksum) in files.items()},
            "sizes": {name: size for name, (size, _) in files.items()},
        }
        with self.saving(draft):
            found = self.draft(draft).sizes() if files else {}
            for name, size in sums["sizes"].items():
                if found.get(name) != size:
                    raise CheckpointError(f"{name} is not there as it was written")
            (self.draft(draft) / _RECORD).put(pack({"model": None, **record, **sums}), durable=True)
            standings = self._current_standings() | {draft.lstrip("."): Standing.of(record)}
            self._catalog.commit(draft, dropped=outdated(standings, keep))
            self._standings = standings

    def _current_standings(self) -> dict[str, Standing]:
        """Each checkpoint's `Standing` by its name, oldest first. A record is read only once."""

        def read(name: str) -> Standing:
            try:
                return Standing.of(_read_record(self._checkpoints / name))
            except (Damaged, FileNotFoundError, NotADirectoryError):
                return Standing()

        names = self._catalog.names()
        unknown = [name for name in names if name not in self._standings]
        self._standings |= zip(unknown, in_parallel(read, unknown), strict=True)
        return {name: self._standings[name] for name in names}

    def best_score(self, goal: str) -> Score | None:
        """The score of the best checkpoint for `goal`, if there is one."""
        with self._using():
            standings = self._current_standings()
        best = best_by_goal(standings).get(goal)
        return standings[best].score if best else None

    def discard(self, draft: str) -> None:
        """Give up a draft."""
        self._catalog.discard(draft)

    @contextlib.contextmanager
    def saving(self, draft: str | None = None) -> Iterator[None]:
        """Turn a failure in the block into a `CheckpointError` that names the folder, and discard `draft`."""
        try:
            yield
        except TakenOver:
            raise
        except Exception as error:
            if draft is not None:
                self.discard(draft)
            message = f"a checkpoint could not be saved in {self._checkpoints}: {error}"
            raise CheckpointError(message) from error

    def read_summary(self) -> dict[str, Any] | None:
        """How the last run here ended, or `None` if it was killed or is still going."""
        with self._using():
            return self._catalog.read_summary()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        metrics = {tag: value if math.isfinite(value) else None for tag, value in summary["metrics"].items()}
        self._catalog.write_summary({**summary, "metrics": metrics})

    def renew_summary(self) -> None:
        """Write `summary.json` again if it is a copy from the log, which a kill may have left unmade."""
        if self.attempt is not None:
            self._catalog.write_summary(self.read_summary())

    def remove_summary(self) -> None:
        with self._using():
            self._catalog.write_summary(None)


def load_newest(checkpoints: Iterable[Checkpoint], load: Callable[[Checkpoint], T]) -> T:
    """Return `load(checkpoint)` for the first of `checkpoints` for which it does not raise `Damaged`."""
    for checkpoint in checkpoints:
        try:
            loaded = load(checkpoint)
        except Damaged as fault:
            _warn_of_damage(checkpoint.folder, fault)
        else:
            unfinished = "" if checkpoint.record["finished"] else ", saved when that run had not finished"
            logger.info("restoring step %d from %s%s", checkpoint.step, checkpoint.folder, unfinished)
            return loaded
    raise CheckpointError("no checkpoint of the trained model is intact")


@contextlib.contextmanager
def reading(folder: Location) -> Iterator[None]:
    """Turn a missing file of a checkpoint into `Damaged`. Any other failure may pass, so it is no damage."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"the checkpoint {folder} is torn: {error.filename} is missing") from None
    except OSError as error:
        raise CheckpointError(f"the checkpoint {folder} cannot be read: {error}") from None


def is_run_folder(files: Collection[str], folders: Collection[str]) -> bool:
    """Whether a folder with these entries is a run's."""
    return LOCK in files and CHECKPOINTS in folders


def _address_hint(folder: RunFolder) -> str:
    if "@" not in folder.path.name:
        return ""
    return "; a checkpoint is named as RUN@20000 or RUN@best, and the newest as RUN alone"


def _steps_of(checkpoints: list[Checkpoint], near: float) -> str:
    """List the checkpoints' steps for a message: all of them, or those nearest to `near`."""
    steps = sorted({each.step for each in checkpoints})
    if not steps:
        return "it has no checkpoints"
    near = min(near, steps[-1])
    shown = sorted(sorted(steps, key=lambda step: abs(step - near))[:_STEPS_SHOWN])
    more = f" and {len(steps) - len(shown)} more" if len(shown) < len(steps) else ""
    return f"it has checkpoints at {', '.join(map(str, shown))}{more}"


def _warn_of_damage(folder: Location, fault: Damaged) -> None:
    warnings.warn(f"{fault}; trying the one before", PipelineWarning, stacklevel=1)


def _read_record(folder: Location) -> dict[str, Any]:
    return unpack((folder / _RECORD).read_bytes(), f"the checkpoint {folder}")


def _file_sum(path: Location) -> FileSum:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            size += len(block)
            checksum = zlib.crc32(block, checksum)
    return FileSum(size, checksum)
