"""`map`, `filter` and `flat_map`: the stages that call the user's function on each item."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from pipeline.definition.classes import call_method, check_class
from pipeline.definition.functions import bind, check_calls, function_name, is_async_generator
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.options import Args, Duration, Function, Role
from pipeline.definition.pacing import Pacing, pacing_of
from pipeline.registry import register


class _FunctionStage(ItemStage):
    """A stage that calls `fn` on each item.

    Args:
        fn: A plain or async function of one item. If it has a parameter `rng`, it gets a NumPy generator
            that depends only on the seed, the stage and the item's key. A class that defines `__call__` is
            built once for each worker, which calls the instance. If that is a context manager, the worker
            enters it first, and leaves it when the run ends.
        args: Keyword arguments for `fn`, or for a class's `__init__`.
        rate: The most calls in a time, such as "20/s", "500/min" or "100/10s", over all the workers and with
            the retries. A number is per second. Several hosts or shards split it evenly.
        retry_on: Which errors `retries` is for: an exception type, a function that says so of an error, or a
            list of these. By default it is for all.
        backoff: The pause before the first retry, which doubles for each further one; or that and the longest
            pause. The default is `["50ms", "10s"]`. An error's `Retry-After` takes its place, and pauses all
            the stage's workers.
    """

    fn: Function
    _: KW_ONLY
    args: Args = None
    rate: Annotated[str | float | None, Role.TUNING] = None
    retry_on: Annotated[Function | str | Sequence[Function | str] | None, Role.TUNING] = None
    backoff: Annotated[Duration | tuple[Duration, Duration] | None, Role.TUNING] = None

    def function(self) -> Callable[..., Any]:
        return call_method(self.fn) or bind(self.fn, 1, self.args)

    def factory(self) -> Callable[[], Any] | None:
        return None if call_method(self.fn) is None else functools.partial(self.fn, **(self.args or {}))

    def pacing(self) -> Pacing:
        return pacing_of(self, self.rate, self.retry_on, self.backoff)

    def default_name(self) -> str:
        return function_name(self.fn)

    def validate(self) -> None:
        if (method := call_method(self.fn)) is not None:
            check_class(self, "fn", self.fn, self.args or {})
        called = method or self.fn
        check_calls(self, [("fn", called, ["item"])], None if method else self.args, supplied=["rng"])
        if self.action != "flat_map" and (inspect.isgeneratorfunction(called) or is_async_generator(called)):
            raise self.refuse(f"{function_name(self.fn)} yields, so it belongs in flat_map", "fn")
        self.pacing()
        for option in ("retry_on", "backoff"):
            if getattr(self, option) is not None and not self.retries:
                raise self.refuse(f"{option} has no effect without retries; give retries too", option)
        super().validate()


@register
class Map(_FunctionStage, kind="map"):
    """Replace each item with `fn(item)`.

    Example:
        def scale(item, factor):
            return item * factor

        Pipeline(range(10)).map(scale, args={"factor": 2}, workers=4)
    """


@register
class Filter(_FunctionStage, kind="filter"):
    """Keep the items for which `fn(item)` is true.

    `fn` must return one truth value, also when the item is a batch.

    Example:
        Pipeline(range(10)).filter(lambda number: number % 2 == 0)
    """

    removes_items = True
    action = "filter"

    def validate(self) -> None:
        fn = self.fn
        if isinstance(fn, type) and not (
            call_method(fn) or hasattr(fn, "__bool__") or hasattr(fn, "__len__")
        ):
            message = f"{fn.__name__} is a class, and its instances are always true; give it a __call__"
            raise self.refuse(message, "fn")
        super().validate()


@register
class FlatMap(_FunctionStage, kind="flat_map"):
    """Replace each item with the items that `fn(item)` yields or returns.

    They are passed on as they come, so there may be any number of them.

    Example:
        Pipeline(["a b", "c"]).flat_map(lambda line: line.split())
    """

    action = "flat_map"
