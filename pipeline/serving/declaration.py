"""Defines and checks the options of `serve`, without importing JAX."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from pipeline.definition.options import Count, Duration, Function, Size
from pipeline.device.options import ModelOptions


class Serve(ModelOptions, kind="serve"):
    """Make a `Server`, which answers concurrent calls by running a jitted function on batches of them.

    A batch runs when it fills the largest bucket, or when its oldest call has waited `max_wait`. It is padded
    to the smallest bucket that holds it. Enter the server with `async with`, on asyncio or trio.

    Args:
        fn: A function `fn(state, batch)`. It returns an array, or dicts and tuples of them, each with one
            value for each row. A row's output must not depend on the other rows.
        example: One request. It fixes the fields, shapes and dtypes of all requests.
        buckets: The batch sizes to compile. Each is rounded up to divide among the devices.
        max_wait: How long a call waits for others, in seconds or as text such as "2ms".
        max_pending: The most calls that may be unanswered. One more raises `Overloaded`.
        seed: The seed of the key for `init`.
        grace: On leaving the block, how many seconds a batch may take before it is abandoned.

    Example:
        async def main():
            async with serve(lambda w, batch: w * batch["x"], state=2.0, example={"x": 0.0}) as model:
                assert await model({"x": 3.0}) == 6
    """

    fn: Function
    _: KW_ONLY
    example: Any
    buckets: Sequence[Size] = (1, 8, 32)
    max_wait: float | Duration = 0.005
    max_pending: Size = 256
    seed: Count = 0
    grace: Duration = 30.0

    def validate(self) -> None:
        self.check_functions(("fn", self.fn, ["state", "batch"]))
        if not self.buckets:
            raise self.refuse("buckets needs at least one batch size", "buckets")
        if not 0 <= float(self.max_wait) < threading.TIMEOUT_MAX:
            raise self.refuse(f"max_wait must be 0 or more seconds, not {self.max_wait}", "max_wait")
