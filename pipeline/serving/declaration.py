"""The declaration of `serve`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from pipeline.definition.options import Count, Duration, Function, Size
from pipeline.device.options import ModelOptions


class Serve(ModelOptions, kind="serve"):
    """Answer concurrent calls by running `fn(state, batch)` on batches of them. Enter it with `async with`.

    `example` is one request, and fixes the fields, shapes and dtypes of all. A batch runs when it has as many
    rows as the largest of `buckets`, or its oldest call has waited `max_wait` seconds; it is padded to the
    smallest bucket that holds it. Past `max_pending` unanswered calls, a call raises `Overloaded`. `seed`
    makes the key for `init`. On leaving, a batch that takes more than `grace` seconds is abandoned.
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
