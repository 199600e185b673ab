"""`map`, `filter` and `flat_map`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from pipeline.definition.functions import bind, check_calls, function_name, is_async_generator
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.options import Args, Function
from pipeline.registry import register


class _FunctionStage(ItemStage):
    fn: Function
    _: KW_ONLY
    args: Args = None

    def function(self) -> Callable[..., Any]:
        return bind(self.fn, 1, self.args)

    def default_name(self) -> str:
        return function_name(self.fn)

    def validate(self) -> None:
        check_calls(self, [("fn", self.fn, ["item"])], self.args, supplied=["rng"])
        if self.action != "flat_map" and (
            inspect.isgeneratorfunction(self.fn) or is_async_generator(self.fn)
        ):
            raise self.refuse(f"{function_name(self.fn)} yields, so it belongs in flat_map", "fn")
        super().validate()


@register
class Map(_FunctionStage, kind="map"):
    """Replace each item with `fn(item)`, which may be a plain or an async function."""


@register
class Filter(_FunctionStage, kind="filter"):
    """Keep the items for which `fn(item)` is true. It must be one truth value, also for a batch."""

    removes_items = True
    action = "filter"

    def validate(self) -> None:
        fn = self.fn
        if isinstance(fn, type) and not (hasattr(fn, "__bool__") or hasattr(fn, "__len__")):
            message = (
                f"{fn.__name__} is a class, and its instances are always true; give one, {fn.__name__}(...)"
            )
            raise self.refuse(message, "fn")
        super().validate()


@register
class FlatMap(_FunctionStage, kind="flat_map"):
    """Replace each item with those that `fn(item)` yields or returns. They stream, so any number will do."""

    action = "flat_map"
