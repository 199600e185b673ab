"""A worker process, as its parent sees it. It can be killed, and cannot outlive the parent."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import select
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from runners.process.arena import Arena
from runners.process.pickling import module_locations
from runners.process.remote_errors import Frame, traceback_of
from runners.process.wire import INTERRUPT_SIGNAL, UNWANTED, MessageKind, SharedMemory, Wire, create_memory

_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": "cpu", "CUDA_VISIBLE_DEVICES": ""}
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_EXIT_SECONDS = 0.5


class WorkerDied(Exception):
    """Raised when a worker process ends in the middle of its work, or a Dask worker is lost.

    The message gives the exit status or the signal. After a crash, the traceback shows where it was.
    """


class ProcessWorker:
    """A new interpreter that runs generator functions for this one, one at a time.

    It is not a fork, and never runs this process's `__main__`. It has the same module path, folder and
    standard output, sees no accelerator, and takes no notice of SIGINT and SIGTERM. It and the programs it
    starts end when this process does. The `__init__` of a package in `deferred` runs there only if one of its
    names is used. It can reach `arena`, if that is given, and the descriptors in `inherited`.

    One thread at a time uses a worker, but any may call `kill` and `stack`.
    """

    def __init__(
        self,
        *,
        deferred: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        arena: Arena | None = None,
        inherited: Sequence[int] = (),
    ) -> None:
        import subprocess

        from runners.process import main as process_main

        self._stack_signal = process_main.STACK_SIGNAL
        deferred = ["runners", *deferred]
        self._settings: bytes | None = pickle.dumps(
            (sys.path, sys.argv, module_locations(deferred), deferred)
        )
        self._signal_lock = threading.Lock()
        self._stack_lock = threading.Lock()
        self._closed = self.killed = False
        self.idle = True
        """Whether every stream so far was read to its end."""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            connection, far_end = socket.socketpair()
            ours.enter_context(connection).setblocking(True)
            theirs.enter_context(far_end)
            memory = create_memory()
            self._wire = Wire(connection, ours.enter_context(contextlib.closing(SharedMemory(memory))))
            lifeline, _ = _pipe(theirs, ours)
            self._stacks, stacks = _pipe(ours, theirs)
            descriptors = [far_end.fileno(), memory, lifeline, stacks, *([arena.descriptor] if arena else [])]
            descriptors += inherited
            flags = ["-P", *["-O"] * sys.flags.optimize, *["-B"] * sys.dont_write_bytecode]
            self._process = subprocess.Popen(
                [sys.executable, *flags, process_main.__file__, *map(str, [os.getpid(), *descriptors])],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**os.environ, **_NO_ACCELERATOR, **(environment or {})},
                start_new_session=True,
            )
            self._resources = ours.pop_all()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self.pid = self._process.pid

    def stream(
        self,
        function: Callable[..., Iterable[Any]],
        *args: Any,
        waiting: Callable[[], object] = lambda: None,
        interval: float = 0.1,
    ) -> Iterator[Any]:
        """Yield the values of `function(scope, *args)`, run in the worker at most three values ahead.

        `scope` is the worker's `WorkerScope`. `waiting` is called whenever nothing has come for `interval`
        seconds, and may raise. Raises what the function raises, `NotSendable` or `WorkerDied`. A worker whose
        stream was not read to its end, or raised one of those two, is fit only to be closed.
        """
        wire, failure = self._wire, None
        request = wire.codec.encode((function, args))
        self.idle = False
        wire.memory.map[UNWANTED] = 0
        with self._noticing_death():
            if self._settings is not None:
                wire.write(self._settings)
                wire.read(1)
                self._settings = None
            wire.send(MessageKind.REQUEST, request, 0)
        del request
        while True:
            while not self._readable.poll(1000 * interval):
                # A fork of the worker may be holding its socket open.
                if not self._signal(0):
                    raise self._death()
                waiting()
            with self._noticing_death():
                kind, value = wire.receive()
                if kind is MessageKind.END:
                    break
                with contextlib.suppress(ConnectionError):
                    wire.write(b"\0")
            if kind is MessageKind.ERROR:
                failure = value
            else:
                yield value
        self.idle = True
        if failure is not None:
            raise failure

    def board(self, size: int) -> bytes:
        """The start of the worker's `scope.board`, as it is now."""
        return self._wire.memory.map[:size]

    def stack(self) -> types.TracebackType | None:
        """Return the worker's current stack as a traceback. This works even while it holds the GIL."""
        with self._stack_lock:
            if self._closed:
                return None
            self._read_stack(0)
            return traceback_of(self._read_stack(0.5)) if self._signal(self._stack_signal) else None

    def ask_to_stop(self) -> None:
        """Set `scope.unwanted` in the worker until the next request."""
        self._wire.memory.map[UNWANTED] = 1

    def interrupt(self) -> None:
        self._signal(INTERRUPT_SIGNAL)

    def kill(self) -> None:
        """Kill the worker and the programs that it started, without waiting."""
        self.killed = True
        self._signal(signal.SIGKILL, os.killpg)

    def close(self) -> None:
        """Let an idle worker exit as a program does, kill it after half a second, and release everything."""
        self.close_all([self])

    @staticmethod
    def close_all(workers: Sequence[ProcessWorker]) -> None:
        """Close several workers, letting them exit in parallel."""
        for worker in workers:
            with contextlib.suppress(OSError):
                worker._wire.connection.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in workers:
            with worker._stack_lock, worker._resources:
                if not worker._closed:
                    worker._closed = True
                    worker._reap(max(0.0, deadline - time.monotonic()))

    def _signal(self, number: int, send: Callable[[int, int], None] = os.kill) -> bool:
        with self._signal_lock:
            if self._process.poll() is not None:
                return False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.pid, number)
            return True

    def _reap(self, patience: float) -> list[Frame]:
        """Wait for the worker's end, which closes the pipe. Returns the stack that a crash left there."""
        frames = self._read_stack(patience if self._signal(0) else 0, patience)
        self.kill()
        self._process.wait()
        return frames

    def _read_stack(self, patience: float, quiet: float = 0.02) -> list[Frame]:
        readable, text = select.poll(), b""
        readable.register(self._stacks, select.POLLIN)
        while readable.poll(1000 * (quiet if text else patience)) and (more := os.read(self._stacks, 65536)):
            text += more
        # The main thread is listed last, innermost call first. From Python 3.14, a crash adds the C stack.
        threads = text.decode(errors="replace").partition("Current thread's C stack trace")[0]
        main = threads.rpartition("(most recent call first):")[2]
        return [(_unescaped(file), int(line), name) for file, line, name in reversed(_FRAME.findall(main))]

    @contextlib.contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            raise self._death() from None

    def _death(self) -> WorkerDied:
        with self._stack_lock:
            frames = self._reap(_EXIT_SECONDS)
        return WorkerDied(_describe_exit(self._process.returncode)).with_traceback(traceback_of(frames))


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    reader.callback(os.close, ends[0])
    writer.callback(os.close, ends[1])
    return ends


def _unescaped(text: str) -> str:
    """Undo the escapes in a name from faulthandler, which writes ASCII only."""
    return re.sub(r"\\(?:x\w{2}|u\w{4}|U\w{8})", lambda found: chr(int(found[0][2:], 16)), text)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"the worker process exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = " (which is how the system ends a process when memory runs out)" if name == "SIGKILL" else ""
    return f"the worker process was killed by {name}{hint}"
