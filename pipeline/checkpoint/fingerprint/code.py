"""A node's functions and `args`, and their fingerprint."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import sys
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.checkpoint.fingerprint.bytecode import Import, summarize
from pipeline.checkpoint.fingerprint.project import Project
from pipeline.checkpoint.fingerprint.state import MISSING, WHOLE, Slot, changed_slots, functions_of
from pipeline.checkpoint.fingerprint.walker import FingerprintPart, Policy, Walker, digest

_REMEMBERED = 1024
_MODULE = re.compile(r"([A-Za-z_]\w*(?:\.\w+)*)(?::[\w.]+)?")
_first_seen: dict[Any, tuple[Any, Initial]] = {}


class Initial(NamedTuple):
    """The first value of something that the code changes. `entries` are those of a dict."""

    entries: int
    digest: bytes


@dataclasses.dataclass(frozen=True)
class Code:
    """A fact of an identity: the functions or other objects of `stage` by option, and their `args`."""

    stage: str
    options: Mapping[str, Any]
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Fingerprint:
    """`parts` are the options of `code` and all that they refer to, by name. `args` are its arguments."""

    def __init__(self, code: Code, policy: Policy) -> None:
        self._code, self._policy = code, policy
        inner = [each.func if type(each) is functools.partial else each for each in code.options.values()]
        self._project = Project([function for each in inner for function in [*functions_of(each)][-1:]])
        self._state = self._walk({})
        if self._state:
            self._state = self._walk(self._state)

    def _walk(self, changing: Mapping[tuple[int, Any], Slot]) -> dict[tuple[int, Any], Slot]:
        walker = Walker(self._policy, self._project, changing)
        options = {name: walker.add(value, name) for name, value in self._code.options.items()}
        self.args: dict[str, FingerprintPart] = {
            name: walker.add(value, name, every_text=self._policy is Policy.CACHE)
            for name, value in self._code.args.items()
        }
        for name, value in self._code.options.items():
            # A method that a stage calls counts even if its class is in an installed package.
            entry = value.__func__ if type(value) is types.MethodType else type(value).__call__
            if type(entry) is types.FunctionType and not self._project.has_file(entry.__code__.co_filename):
                options[name].described = [options[name].described, summarize(entry.__code__).digest]
            # A resume compares all of `args`, even those that the function edits.
            walker.bind(value, self._code.args if self._policy is Policy.CACHE else {})
        self.parts: dict[str, FingerprintPart] = {
            f"<{name}>": part for name, part in options.items()
        } | walker.parts
        for file, part in walker.importers.items():
            found = map(_MODULE.fullmatch, self.texts())
            imports = tuple(Import(each[1], 0, ()) for each in found if each)
            part.deferred.append(functools.partial(self._project.imported, imports, file))
        return changed_slots(walker.uses, self._project)

    def texts(self) -> list[str]:
        """The texts among the arguments, constants and variables, once each."""
        parts = [*self.args.values(), *self.parts.values()]
        return list(dict.fromkeys(text for part in parts for text in part.texts))

    def initial_state(self) -> list[Initial]:
        """What the code changes as it runs, as it was when this process first met it."""
        return [*map(self._initial, self._state.values())]

    def initial_tables(self) -> list[Initial]:
        """Those that are dicts. They may hold settings, where a counter, a clock or a buffer holds none."""
        _forget_unused()
        slots = (slot for slot in self._state.values() if slot.key is WHOLE)
        return [self._initial(slot) for slot in slots if issubclass(type(slot.owner), dict)]

    def _initial(self, slot: Slot) -> Initial:
        key = slot.id, self._policy
        if key not in _first_seen:
            value, owner = slot.value(), slot.owner
            # The owner is kept, or watched, so that its id cannot come to mean another object.
            with contextlib.suppress(TypeError):
                owner = weakref.ref(owner, lambda _: _first_seen.pop(key, None))
            if len(_first_seen) >= _REMEMBERED:
                del _first_seen[next(iter(_first_seen))]
            walker = Walker(self._policy, self._project)
            parts = [walker.add(None if value is MISSING else value), *walker.parts.values()]
            entries = len(value) if issubclass(type(value), dict) else 0
            _first_seen[key] = owner, Initial(entries, digest([part.digest() for part in parts])[:8])
        return _first_seen[key][1]


def _forget_unused() -> None:
    """A dict cannot be watched, and a memo that nothing else refers to may be large."""
    alone = [object()]
    for key, entry in list(_first_seen.items()):
        if type(entry[0]) is dict and sys.getrefcount(entry[0]) == sys.getrefcount(alone[0]):
            _first_seen.pop(key, None)
