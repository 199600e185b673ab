"""SIGINT and SIGTERM: the first stops a run in good order, and the second ends the process."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator

_SHOW_CURSOR = b"\x1b[?25h\n"


class Signals:
    """Handles SIGINT and SIGTERM. `received` is the first signal, if one has come.

    Outside a `calling` block there is nothing to save, so a signal ends the process at once.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._owner = os.getpid()
        self._inbox: queue.SimpleQueue[bool] | None = None

    def handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._owner:  # A child that the user's code forked has inherited this handler.
            os._exit(128 + number)
        if self._inbox is not None and self.received is None:
            self.received = number
            self._inbox.put(True)
            return
        with contextlib.suppress(OSError):
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR)
        os._exit(128 + number)

    @contextlib.contextmanager
    def calling(self, stop: Callable[[threading.Event], None]) -> Iterator[None]:
        """Within the block, the first signal calls `stop` with an event that is set when the block ends.

        It gets a thread of its own, since a handler may interrupt the very code that holds a lock it needs.
        """
        inbox: queue.SimpleQueue[bool] = queue.SimpleQueue()
        ended = threading.Event()
        thread = threading.Thread(
            target=lambda: stop(ended) if inbox.get() else None, name="pipectl signals", daemon=True
        )
        thread.start()
        self._inbox = inbox
        try:
            yield
        finally:
            self._inbox = None
            ended.set()
            inbox.put(False)
            thread.join()


@contextlib.contextmanager
def handling() -> Iterator[Signals]:
    """Install the handlers until the block ends."""
    signals = Signals()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signals.handle))
        yield signals
