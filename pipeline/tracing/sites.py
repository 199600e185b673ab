"""Finds the line of the user's code that made an equation."""

from __future__ import annotations

import functools
import inspect
import os
import sysconfig
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class Site(NamedTuple):
    file: str | None = None
    line: int | None = None
    installed: bool = True


@functools.cache
def _owner(file: str) -> str:
    if file.startswith((_JAX, _OURS)):
        return "runtime"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return "runtime" if file.startswith(_STANDARD) else "user"


def equation_site(traceback: Any, caller: Site, boundary: str) -> Site:
    """The innermost frame in the user's own files, or else `caller`: the site of the enclosing call.

    Frames of installed packages count only when there is nothing better. Frames from the file `boundary`
    outwards belong to whoever asked for the trace.
    """
    library = None
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_filename == boundary:
            break
        owner = _owner(code.co_filename)
        if owner == "user":
            return Site(code.co_filename, traceback.code_addr2line(code, offset), installed=False)
        if owner == "library" and library is None:
            library = Site(code.co_filename, traceback.code_addr2line(code, offset))
    return library if library and caller.installed else caller


def definition_site(fn: Callable[..., Any]) -> Site:
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return definition_site(fn.func)
    code = getattr(fn, "__code__", None)
    if code is None or _owner(code.co_filename) == "runtime":
        return Site()
    return Site(code.co_filename, code.co_firstlineno)
