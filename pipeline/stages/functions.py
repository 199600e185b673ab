"""`map`, `filter` and `flat_map`: the stages that call the user's function on each item."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from pipeline.definition.classes import call_method, check_class
from pipeline.definition.functions import bind, check_calls, function_name, is_async_generator
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.options import Args, Function
from pipeline.registry import register


class _FunctionStage(ItemStage):
    """A stage that calls `fn` on each item.

    Args:
        fn: A plain or async function of one item. If it has a parameter `rng`, it gets a NumPy generator
            that depends only on the seed, the stage and the item's key. A class that defines `__call__` is
            built once for each worker, which calls the instance. If that is a context manager, the worker
            enters it first, and leaves it when the run ends.
        args: Keyword arguments for `fn`, or for a class's `__init__`.
    """

    fn: Function
    _: KW_ONLY
    args: Args = None

    def function(self) -> Callable[..., Any]:
        return call_method(self.fn) or bind(self.fn, 1, self.args)

    def factory(self) -> Callable[[], Any] | None:
        return None if call_method(self.fn) is None else functools.partial(self.fn, **(self.args or {}))

    def default_name(self) -> str:
        return function_name(self.fn)

    def validate(self) -> None:
        if (method := call_method(self.fn)) is not None:
            check_class(self, "fn", self.fn, self.args or {})
        called = method or self.fn
        check_calls(self, [("fn", called, ["item"])], None if method else self.args, supplied=["rng"])
        if self.action != "flat_map" and (inspect.isgeneratorfunction(called) or is_async_generator(called)):
            raise self.refuse(f"{function_name(self.fn)} yields, so it belongs in flat_map", "fn")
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
