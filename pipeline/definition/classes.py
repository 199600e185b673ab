"""A class that defines `__call__` can take a function's place. It is built with `args`, and then called."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, ExitStack
from typing import TYPE_CHECKING, Any

from pipeline.definition.functions import function_name, is_async, keywords, signature_of, unbound
from pipeline.errors import did_you_mean, unwrapped

if TYPE_CHECKING:  # Worker processes import this module, and need no declarations.
    from pipeline.definition.declaration import Declaration


def call_method(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """If `function` is a class that defines `__call__`, that method as an instance would have it.

    The method is for looking at, not for calling. Other classes, such as `int` or `type`, give `None`.
    """
    if not isinstance(kind := unbound(function), type):
        return None
    method = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
    if method is None or isinstance(method, types.WrapperDescriptorType):
        return None
    return method.__get__(object(), kind) if hasattr(method, "__get__") else method  # type: ignore[no-any-return]


def check_class(owner: Declaration, option: str, given: Callable[..., Any], args: Mapping[str, Any]) -> None:
    """Refuse a class that cannot be built with `args`, or that its workers could not enter."""
    kind: Any = unbound(given)
    name, signature = function_name(given), signature_of(given)
    if signature is not None:
        if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            for unknown in sorted(args.keys() - set(valid := keywords(given, 0))):
                message = f'args has "{unknown}", which is not a parameter of {name}.__init__'
                raise owner.refuse(f"{message}; {did_you_mean(unknown, valid)}", "args")
        try:
            if not hasattr(kind.__init__, "__wrapped__"):  # A decorator may supply some parameters.
                signature.bind(**args)
        except TypeError as error:
            raise owner.refuse(
                f"{name} defines __call__, so it is built once with args, but that fails: {error}. Add "
                f"it to args, or to make one from each item, give lambda item: {name}(item)",
                option,
            ) from None
    for pair in (("__enter__", "__exit__"), ("__aenter__", "__aexit__")):
        if hasattr(kind, pair[0]) != hasattr(kind, pair[1]):
            raise owner.refuse(f"{name} must define both {pair[0]} and {pair[1]}, or neither", option)
    for plain in ("__enter__", "__exit__"):
        if inspect.iscoroutinefunction(getattr(kind, plain, None)):
            raise owner.refuse(f"{name}.{plain} is an async def, so name it __a{plain[2:]}", option)
    method = call_method(given)
    if hasattr(kind, "__aenter__") and not (hasattr(kind, "__enter__") or (method and is_async(method))):
        raise owner.refuse(f"{name} has __aenter__, so its __call__ must be an async def", option)


def start_instance(factory: Callable[[], Any], exits: ExitStack) -> Any:
    """Build an instance, and if it is a context manager, enter it until `exits` is closed."""
    instance = factory()
    if isinstance(instance, AbstractContextManager):
        exits.enter_context(instance)
    return instance


async def start_async_instance(factory: Callable[[], Any], exits: AsyncExitStack) -> Any:
    """`start_instance` on an event loop, where `__aenter__` is preferred. Close `exits` in the same task."""
    instance = factory()
    if isinstance(instance, AbstractAsyncContextManager):
        await exits.enter_async_context(instance)
    elif isinstance(instance, AbstractContextManager):
        exits.enter_context(instance)
    return instance


def leave_instance(exits: ExitStack, failure: BaseException | None) -> None:
    """Close `exits` as a `with` block that raised `failure` would. The instance cannot suppress that."""
    with _telling(failure) as details:
        exits.__exit__(*details)


async def leave_async_instance(exits: AsyncExitStack, failure: BaseException | None) -> None:
    with _telling(failure) as details:
        await exits.__aexit__(*details)


@contextlib.contextmanager
def _telling(failure: BaseException | None) -> Iterator[tuple[Any, Any, Any]]:
    """Give the arguments of `__exit__`, which may raise `failure` again, as a task group does."""
    if failure is None:
        yield None, None, None
        return
    traceback = failure.__traceback__
    try:
        yield type(failure), failure, traceback
    except Exception as error:
        if unwrapped(error) is not unwrapped(failure):
            raise
    finally:
        failure.with_traceback(traceback)
