"""A `StepQueue` holds the steps that all hosts have agreed to take, so that no step waits for the network.

Each host reads batches ahead. In a round, a thread of each host offers those that it has read, and host 0
answers with the steps that every host can take. Rounds go on while the steps run, up to a second ahead.

A host that must stop says so in the next round. All hosts then pause, and tell in one more round how many
steps they have begun. Each goes on to the largest of these, since a step that one host has launched waits for
all the others.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from pipeline.data.chunk import Chunk, Position, Stopped
from pipeline.definition.context import ChunkQueue, Context
from pipeline.errors import DataError
from runners import Coordinator, ThreadRunner

T = TypeVar("T")

ENDED = ""
"""The offer of a host whose data has ended."""

_SECONDS_AHEAD = 1.0
_FEWEST_AHEAD = 2
_MOST_AHEAD = 260
_BYTES_AHEAD = 256 << 20
_ROUND_SECONDS = 0.1  # The longest pause between rounds, and so the time that the news of a stop may take.
_FETCH_SECONDS = 0.1


class StepRules(Protocol):
    """What the stage decides about its steps."""

    def offer(self, batch: Any) -> str:
        """Describe a batch by what the other hosts must know of it."""

    def choose(self, offers: Mapping[str, int], number: int) -> list[str]:
        """On host 0: the offers that make step `number`, or none if the data ends before it.

        `offers` maps each offer to the first host that makes it. It may raise `DataError`.
        """

    def wants_checkpoint(self, number: int) -> bool:
        """On host 0: whether to save after step `number`."""


class AgreedStep(NamedTuple):
    """One step, as all hosts have agreed on it.

    Attributes:
        chunk: This host's batch. It is empty if the host gives none, and then only has the position.
        offers: The offers that make the step, each with the first host that gives one.
        everyone: Whether every host gives a batch.
        save: Whether to save a checkpoint after it.
        fetch: Whether to fetch the metrics from the devices after it.
    """

    chunk: Chunk
    offers: dict[str, int]
    everyone: bool
    save: bool
    fetch: bool


class _RoundInput(NamedTuple):
    """What some hosts say in a round.

    Attributes:
        steps: For each coming step that all of them can speak for, their offers.
        halts: Whether the data of one of them has failed, or been stopped, right after those steps.
        stops: Whether one of them must stop.
        rate: The fewest steps that one of them has begun in the last `_SECONDS_AHEAD`.
    """

    steps: list[dict[str, int]]
    halts: bool
    stops: bool
    rate: int


class StepQueue:
    """Turns this host's `batches`, one to a chunk, into the steps of all hosts. Use it inside `running`.

    For each step, call `peek` and then `begin`. When a host stops, or its data fails, they raise on every
    host before the same step. The run starts at the position `start`, after `done` steps.
    """

    def __init__(
        self, batches: ChunkQueue, rules: StepRules, context: Context, start: Position, done: int = 0
    ) -> None:
        self._batches = batches
        self._rules = rules
        self._context = context
        self._changed = threading.Condition()
        self._ready: collections.deque[tuple[str, Chunk]] = collections.deque()
        self._agreed: collections.deque[AgreedStep] = collections.deque()
        self._read_to: Callable[[], Position] = lambda: start
        self._exhausted = False
        self._data_error: BaseException | None = None
        self._batch_bytes = 1
        self._begun_at: collections.deque[float] = collections.deque()
        self._begun = self._planned = self._fetched = done
        self._ending: Literal["ended", "halted"] | DataError | None = None
        """What follows the agreed steps, once that is known."""
        self._stop: BaseException | None = None
        self._paused = False
        self._last: int | None = None
        """After a stop, the step that all hosts end with."""
        self._fault: BaseException | None = None
        self._closed = False
        self._failed = False

    @contextlib.contextmanager
    def running(self, before_halt: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Take part in the rounds. Every host calls `before_halt` just before `peek` or `begin` raises."""
        self._before_halt = before_halt
        # Not the run's coordinator: the hosts must still agree on their last step once that is cancelled.
        with Coordinator(grace=math.inf) as coordinator:
            try:
                coordinator.start(ThreadRunner(self._take_part, name="pipectl steps"))
                if self._context.eager is None:
                    coordinator.start(ThreadRunner(self._read_ahead, name="pipectl batches"))
                yield
                if isinstance(self._stop, Exception):  # It came in the last step, so nothing has raised it.
                    raise self._stop
            except Exception:
                self._failed = True
                raise
            finally:
                self._closed = True
                self.stop()
                self._batches.close()

    def peek(self) -> AgreedStep | None:
        """Wait for the next step and return it, or `None` if the data has ended for all hosts."""
        return self._next(begin=False)

    def begin(self) -> None:
        """Bind all hosts to take the step that `peek` gave."""
        self._next(begin=True)

    def stop(self, error: BaseException | None = None) -> None:
        """End all hosts soon. This one first gets the steps that another has begun, and then `error`."""
        with self._changed:
            self._stop = self._stop or error or Stopped()
            self._paused = True
            self._changed.notify_all()

    @property
    def stopping(self) -> bool:
        """Whether this host has called `stop`."""
        return self._stop is not None

    def catching_up(self, work: Generator[T]) -> Generator[T]:
        """Yield from `work`, which takes the steps. If closed, first let it take those that are due."""
        for item in work:
            try:
                yield item
            except GeneratorExit:
                self.stop()
                with contextlib.suppress(Stopped):
                    collections.deque(work, 0)
                raise

    def last_position(self) -> Callable[[], Position]:
        """The position after the agreed steps."""
        with self._changed:
            return self._ready[0][1].place(0) if self._ready else self._read_to

    def take_unused(self, timeout: float | None) -> Chunk | None:
        """After the end: the next batch that is in no step, or `None`. Raises `TimeoutError` if not known.

        If the data fails before that batch, this raises the failure, as a run on one host would.
        """
        while self._context.eager is not None and not self._ready and not self._exhausted:
            self._read()
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._exhausted, timeout)
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()[1]
        if isinstance(self._data_error, Exception):
            raise self._data_error
        if not self._exhausted or self._data_error is not None:
            raise TimeoutError
        return None

    def _next(self, *, begin: bool) -> AgreedStep | None:
        while True:
            if self._context.coordinator.cancelled:
                self.stop()
            with self._changed:
                if self._fault is not None:
                    raise self._fault
                if self._agreed and (not self._paused or self._begun < (self._last or 0)):
                    return self._pop() if begin else self._agreed[0]
                if not self._agreed and self._ending == "ended":
                    return None
                if (not self._agreed and self._ending is not None) or self._last is not None:
                    break
                if self._context.eager is None or self._ready or self._exhausted or self._paused:
                    with self._context.waiting():
                        self._changed.wait()
                    continue
            self._read()
        self._before_halt()
        raise self._reason()

    def _pop(self) -> AgreedStep:
        self._begun += 1
        self._begun_at.append(time.monotonic())
        step = self._agreed.popleft()
        if self._is_round_due() or self._has_room():  # Waking threads at every step would slow short steps.
            self._changed.notify_all()
        return step

    def _reason(self) -> BaseException:
        """Why there is no further step."""
        if not self._agreed and isinstance(self._ending, DataError):
            return self._ending
        if self._stop is not None:
            return self._stop
        if self._data_error is not None and not self._agreed and not self._ready:
            return self._data_error
        # The reason is another host's. That one leaves, which makes this call raise it.
        with self._context.waiting():
            self._context.hosts.all_gather()
        return Stopped()

    def _rate(self) -> int:
        times, since = self._begun_at, time.monotonic() - _SECONDS_AHEAD
        while times and times[0] < since:
            times.popleft()
        return len(times)

    def _window(self) -> int:
        """How many batches this host may hold, agreed on or not."""
        wanted = min(2 * _FEWEST_AHEAD + self._rate(), _MOST_AHEAD)
        return max(_FEWEST_AHEAD, min(wanted, _BYTES_AHEAD // self._batch_bytes))

    def _has_room(self) -> bool:
        return not self._exhausted and len(self._ready) + len(self._agreed) <= self._window() * 3 // 4

    def _is_round_due(self) -> bool:
        can_offer = self._ending is None and bool(self._ready or self._exhausted)
        return self.stopping or (can_offer and len(self._agreed) <= self._window() // 2)

    def _read_ahead(self) -> None:
        while not self._exhausted and not self._closed:
            self._read()
            with self._changed:
                if len(self._ready) + len(self._agreed) >= self._window():
                    self._changed.wait_for(lambda: self._closed or self._has_room())

    def _read(self) -> None:
        ready = None
        try:
            if chunk := self._batches.get():
                ready = self._rules.offer(chunk.rows()[0]), chunk
                self._batch_bytes = chunk.nbytes + 1
        except BaseException as error:
            chunk = None
            self._data_error = error
        with self._changed:
            if ready is not None:
                self._ready.append(ready)
            if chunk is None:
                self._exhausted = True
            else:
                self._read_to = chunk.place(len(chunk))
            if self._is_round_due() or self._ending is not None:
                self._changed.notify_all()

    def _take_part(self) -> None:
        hosts = self._context.hosts.ahead
        try:
            while True:
                report = hosts.reduce(self._report(), _combined)
                if (plan := hosts.broadcast(report and self._plan(_RoundInput(*report)))) is None:
                    break
                self._follow(*plan)
            with self._changed:
                self._paused = True
            own = self._begun, self._begun if self._failed else math.inf
            last, possible = hosts.broadcast(hosts.reduce(own, _extremes))
            self._last = min(last, possible)
            if possible < last and not self._failed:
                # A host that has failed cannot catch up, so a step here may wait for it for ever.
                self._context.coordinator.cancel()
        except BaseException as error:
            self._fault = error
            hosts.leave(error)
        with self._changed:
            self._changed.notify_all()

    def _report(self) -> _RoundInput:
        """Wait until a round is due, and return what this host says in it."""
        index = self._context.hosts.index
        with self._changed:
            self._changed.wait_for(self._is_round_due, _ROUND_SECONDS)
            if self._context.coordinator.cancelled:
                self.stop()
            steps = [{offer: index} for offer, _ in self._ready]
            if self._exhausted and self._data_error is None:
                steps += [{ENDED: index}] * (self._window() - len(steps) - len(self._agreed))
            return _RoundInput(
                steps, self._exhausted and self._data_error is not None, self.stopping, self._rate()
            )

    def _plan(self, report: _RoundInput) -> tuple[list[Any], str | None] | None:
        """On host 0: the next steps and what follows them, if that is known. It is `None` for a stop."""
        if report.stops:
            return None
        steps: list[Any] = []
        if self._ending is not None:
            return steps, None
        for offers in report.steps:
            try:
                chosen = self._rules.choose(offers, self._planned + 1)
            except DataError as error:
                return steps, error.message
            if not chosen:
                return steps, "ended"
            self._planned += 1
            if fetch := self._planned - self._fetched >= report.rate * _FETCH_SECONDS / _SECONDS_AHEAD:
                self._fetched = self._planned
            save = self._rules.wants_checkpoint(self._planned)
            steps.append(
                [{offer: offers[offer] for offer in chosen}, len(chosen) == len(offers), save, fetch]
            )
            if offers.keys() - {ENDED, *chosen}:
                return steps, None  # Some hosts keep their batch, so their later offers have moved.
        return steps, "halted" if report.halts else None

    def _follow(self, steps: list[Any], ending: Any) -> None:
        with self._changed:
            for offers, *decisions in steps:
                gives = self._ready and self._ready[0][0] in offers
                chunk = self._ready.popleft()[1] if gives else Chunk.empty(self.last_position())
                self._agreed.append(AgreedStep(chunk, offers, *decisions))
            if ending in ("ended", "halted"):
                self._ending = ending
            elif ending is not None:
                self._ending = DataError(ending, key=self._ready[0][1].keys[0] if self._ready else None)
            self._changed.notify_all()


def _combined(first: Any, second: Any) -> _RoundInput:
    one, other = _RoundInput(*first), _RoundInput(*second)
    steps = [
        {offer: min(own.get(offer, host), host) for offer, host in (own | more).items()}
        for own, more in zip(one.steps, other.steps, strict=False)
    ]
    halts = any(each.halts and len(each.steps) == len(steps) for each in (one, other))
    return _RoundInput(steps, halts, one.stops or other.stops, min(one.rate, other.rate))


def _extremes(first: Any, second: Any) -> tuple[int, float]:
    return max(first[0], second[0]), min(first[1], second[1])
