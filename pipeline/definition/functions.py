"""Users' functions: their names, and the `args` that go to them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_origin

from pipeline.errors import did_you_mean

if TYPE_CHECKING:  # Worker processes import this module, and need no declarations.
    from pipeline.definition.declaration import Declaration

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def unbound(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function in a `functools.partial`, or the class in an alias such as `Model[int]`."""
    if isinstance(function, functools.partial):
        return unbound(function.func)
    return get_origin(function) or function


def function_name(function: Callable[..., Any]) -> str:
    function = unbound(function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _is(test: Callable[[Any], bool], function: Callable[..., Any]) -> bool:
    return test(unbound(function)) or test(type(unbound(function)).__call__)


def is_async_generator(function: Callable[..., Any]) -> bool:
    return _is(inspect.isasyncgenfunction, function)


def is_async(function: Callable[..., Any]) -> bool:
    return _is(inspect.iscoroutinefunction, function) or is_async_generator(function)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def keywords(function: Callable[..., Any], positional: int) -> list[str]:
    """The parameters that can be given by name after `positional` arguments."""
    signature = signature_of(function)
    parameters = list(signature.parameters.values()) if signature else []
    return [
        parameter.name
        for i, parameter in enumerate(parameters)
        if parameter.kind in _BY_NAME and (i >= positional or parameter.kind is parameter.KEYWORD_ONLY)
    ]


def _declared(function: Callable[..., Any], positional: int, args: Mapping[str, Any]) -> dict[str, Any]:
    signature = signature_of(function)
    if signature is None or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        return dict(args)
    return {name: args[name] for name in keywords(function, positional) if name in args}


def bind(function: Callable[..., Any], positional: int, args: Mapping[str, Any] | None) -> Callable[..., Any]:
    """Return `function` with those of `args` bound that it declares after its `positional` arguments."""
    declared = _declared(function, positional, args) if args else None
    return functools.partial(function, **declared) if declared else function


def check_calls(
    owner: Declaration,
    calls: Sequence[tuple[str, Callable[..., Any], Sequence[str]]],
    args: Mapping[str, Any] | None,
    supplied: Sequence[str] = (),
) -> None:
    """Refuse an argument that no function declares, and a function that cannot be called as it will be.

    Each entry of `calls` has the name of the option that holds a function, the function, and the names of its
    positional arguments. `supplied` are keywords that the stage itself gives to a function that declares
    them.
    """
    args = args or {}
    unused = set(args).difference(*(_declared(function, len(given), args) for _, function, given in calls))
    for name in sorted(unused):
        valid = [keyword for _, function, given in calls for keyword in keywords(function, len(given))]
        functions = " or ".join(function_name(function) for _, function, _ in calls)
        message = f'args has "{name}", which is not a parameter of {functions}; {did_you_mean(name, valid)}'
        if isinstance(kind := unbound(calls[0][1]), type):
            message += f". To be built once with args, {kind.__name__} needs a method __call__"
        raise owner.refuse(message, "args")
    for option, function, given in calls:
        # A decorator may supply some of the wrapped function's parameters, so only a bare one is checked.
        signature = None if hasattr(function, "__wrapped__") else signature_of(function)
        if signature is not None:
            own = dict.fromkeys(set(supplied) & set(keywords(function, len(given))))
            try:
                signature.bind(*given, **{**own, **_declared(function, len(given), args)})
            except TypeError as error:
                call = f"{function_name(function)}({', '.join(given)})"
                raise owner.refuse(f"cannot call {call}: {error}", option) from None
