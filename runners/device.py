"""The device worker, which keeps JAX devices busy. JAX is imported only when one is made."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_DEEPEST = 8
_SLOW_SECONDS = 0.01


class DeviceWorker:
    """Launches computations on the devices of one platform, and keeps only a few in flight.

    Making one and calling it block, so give it a thread. Its `devices` are JAX's. If its `on_launch` is set,
    it is called with each computation's token and the `perf_counter` time of the launch.

    Args:
        platform: "cuda", "tpu" or "cpu". By default it is the best there is. `LookupError` says that there
            is no such device.

    Example:
        from runners import DeviceWorker

        worker = DeviceWorker("cpu")
        for number in range(4):
            result = worker.launch(jax.jit(jnp.square), number)
            worker.throttle()
    """

    def __init__(self, platform: str | None = None) -> None:
        import jax

        try:
            self.devices: list[Any] = jax.devices(platform)
        except RuntimeError:
            raise LookupError(f"JAX finds no {platform} device, only {_describe(jax.devices())}") from None
        self._wait: Callable[[Any], object] = jax.block_until_ready
        self._in_flight: collections.deque[Any] = collections.deque()
        self._depth = 1
        self.on_launch: Callable[[Any, float], None] | None = None

    def __str__(self) -> str:
        return _describe(self.devices)

    def launch(
        self, function: Callable[..., T], *args: Any, token: Callable[[T], Any] = lambda out: out
    ) -> T:
        """Call a jitted function, and return its result without waiting for the device.

        Args:
            function: What to call.
            *args: Its arguments.
            token: Picks from the result an output to wait on, which must not be donated to a later call.
        """
        result = function(*args)
        self._in_flight.append(token(result))
        self.announce(self._in_flight[-1])
        return result

    def announce(self, token: Any) -> None:
        """Tell `on_launch` of a computation, which need not have gone through `launch`."""
        if self.on_launch is not None:
            self.on_launch(token, time.perf_counter())

    @property
    def idle(self) -> bool:
        """Whether all that was launched has finished. Any thread may ask."""
        import jax

        newest = jax.tree.leaves(list(self._in_flight.copy())[-1:])
        return all(leaf.is_deleted() or leaf.is_ready() for leaf in newest)

    def throttle(self) -> None:
        """Wait until only enough is in flight to keep the devices busy, so that a stop is quick."""
        if len(self._in_flight) <= self._depth:
            return
        # Wait for half of the computations at once, which costs the host a third as much as waking for each.
        started, count = time.perf_counter(), len(self._in_flight) - (self._depth + 1) // 2
        # The newest is waited for first, so that the thread sleeps once.
        self._wait([self._in_flight.popleft() for _ in range(count)][::-1])
        slow = time.perf_counter() - started > _SLOW_SECONDS * count
        self._depth = max(1, self._depth // 2) if slow else min(_DEEPEST, self._depth + 1)


def _describe(devices: list[Any]) -> str:
    first = devices[0]
    platform = "cuda" if first.platform == "gpu" and "cuda" in repr(first).lower() else first.platform
    kind = "" if first.device_kind == platform else f", {first.device_kind}"
    return f"{platform} ({len(devices)} device{'s' * (len(devices) > 1)}{kind})"
