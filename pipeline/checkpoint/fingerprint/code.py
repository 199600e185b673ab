"""The fingerprint of a stage's code: its functions, its `args`, and everything that they refer to.

`Code` says what to cover, and `Fingerprint` covers it under either policy. `StageCode` is the form that a
position stores, and says in words what has changed.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.checkpoint.fingerprint.bytecode import Import, summarize
from pipeline.checkpoint.fingerprint.paths import (
    file_digest,
    file_stamp,
    files_being_written,
    paths_in_folders,
    possible_paths,
    weights_in,
)
from pipeline.checkpoint.fingerprint.project import Project
from pipeline.checkpoint.fingerprint.references import MISSING, WHOLE, Slot, changed_slots, functions_of
from pipeline.checkpoint.fingerprint.walker import SECRET, FingerprintPart, Policy, Walker, digest
from pipeline.definition.functions import function_name

_REMEMBERED = 1024
_MODULE = re.compile(r"([A-Za-z_]\w*(?:\.\w+)*)(?::[\w.]+)?")
_first_seen: dict[Any, tuple[Any, Initial]] = {}
_PYTHON = "{}.{}".format(*sys.version_info)
_NAMED_PARTS = 100
_FILES = 1000
_SHORT_TEXT = 7
_before_runs: dict[tuple[int, bytes], bytes] = {}
"""The digests that objects had before a run changed them, keyed by their id and their contents afterwards."""


class Initial(NamedTuple):
    """The digest of the first value of something that the code changes, and for a dict, its length."""

    entries: int
    digest: bytes


@dataclasses.dataclass(eq=False, repr=False)
class Code:
    """The code of `stage`, as a fact: its functions and other objects by option name, and their `args`."""

    stage: str
    options: Mapping[str, Any]
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Fingerprint:
    """The description of a `Code`, without what the code changes as it runs.

    `parts` has its functions and all that they refer to, by name, and `args` its arguments.
    """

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

    def every_part(self) -> list[FingerprintPart]:
        return [*self.args.values(), *self.parts.values()]

    def texts(self) -> list[str]:
        """The texts among the arguments, constants and variables, once each."""
        return list(dict.fromkeys(text for part in self.every_part() for text in part.texts))

    def initial_state(self) -> list[Initial]:
        """Return a digest of each value that the code changes as it runs, as this process first saw it."""
        return [*map(self._initial, self._state.values())]

    def initial_tables(self) -> list[Initial]:
        """Return `initial_state` for dicts only. A dict may hold settings, unlike a counter or a buffer."""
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
    """Let go of the dicts that only `_first_seen` holds. They may be large, and take no weak reference."""
    alone = [object()]
    for key, entry in list(_first_seen.items()):
        if type(entry[0]) is dict and sys.getrefcount(entry[0]) == sys.getrefcount(alone[0]):
            _first_seen.pop(key, None)


class StageCode:
    """A stage's code, `args` and the files that they name, as a position stores and compares them.

    The fingerprint is taken as the run opens, before any function can change what it refers to.
    """

    def __init__(self, code: Code) -> None:
        self.code = code
        self._fingerprint = Fingerprint(code, Policy.RESUME)
        for part in self._fingerprint.every_part():
            part.known_digest = _before_runs.get(_contents_key(part))
        texts = self._fingerprint.texts()
        named = (path for path in possible_paths(texts) if "." in path or os.sep in path)
        found = [*itertools.islice(named, _FILES), *paths_in_folders(texts)]
        folders = [path for path in itertools.islice(possible_paths(texts), _FILES) if path.strip("./")]
        paths = map(os.path.abspath, [*found, *(file for each in folders for file in weights_in(each))])
        self._stamps = {path: stamp for path in paths if (stamp := file_stamp(path))}
        outputs = files_being_written() if self._stamps else ()
        self._stamps = {
            path: at for path, at in self._stamps.items() if os.path.realpath(path) not in outputs
        }
        self._tables = self._fingerprint.initial_tables()

    def prepare(self) -> None:
        """Take the digests of large values now, before the run can change them."""
        for part in self._fingerprint.every_part():
            part.digest()

    def note_own_changes(self) -> None:
        """After a run, remember the earlier digest of each object that the run itself changed.

        Otherwise the next run in this process would take a change, such as to a tokenizer's cache, for an
        edit.
        """
        after = Fingerprint(self.code, Policy.RESUME)
        pairs = [(self._fingerprint.parts.get(label), part) for label, part in after.parts.items()]
        pairs += [(self._fingerprint.args[name], part) for name, part in after.args.items()]
        for before, now in pairs:
            if before is None or before.value is not now.value or before.described == now.described:
                continue
            if before.known_digest or not before.deferred:
                if len(_before_runs) >= _REMEMBERED:
                    _before_runs.clear()
                _before_runs[_contents_key(now)] = before.digest()

    @functools.cached_property
    def args(self) -> dict[str, Any]:
        return {name: _summary(part) for name, part in self._fingerprint.args.items()}

    @functools.cached_property
    def _parts(self) -> dict[str, Any]:
        parts = [(label, _summary(part)) for label, part in self._fingerprint.parts.items()]
        rest = {"something that it uses": digest(parts[_NAMED_PARTS:])} if parts[_NAMED_PARTS:] else {}
        names = {f"<{option}>": [function_name(value)] for option, value in self.code.options.items()}
        return {
            label: [*names[label], value] if label in names else value
            for label, value in parts[:_NAMED_PARTS]
        } | rest

    @functools.cached_property
    def _digests(self) -> dict[str, Any]:
        return {path: file_digest(path) for path in self._stamps}

    def _files(self) -> dict[str, Any]:
        """The named files' digests, without those that the run has changed: they are its output."""
        self._stamps = {path: stamp for path, stamp in self._stamps.items() if file_stamp(path) == stamp}
        files = collections.defaultdict(set)
        for path in self._stamps:
            files[os.path.basename(path)].add(self._digests[path] or b"")
        return {name: b"".join(sorted(digests)) for name, digests in files.items()}

    def stored(self) -> list[Any]:
        return [_PYTHON, self._parts, self._files(), self._tables]

    def changes_since(self, stored: list[Any], owner: str) -> Iterator[str]:
        """Yield a sentence for each difference from `stored`, apart from differences in `args`."""
        python, parts, files, tables = stored
        # Compare only the files that were stored. Any other is the run's output: it did not exist when the
        # run began, or changed during it.
        self._stamps = {
            path: stamp for path, stamp in self._stamps.items() if os.path.basename(path) in files
        }
        for name, value in self._files().items():
            if value != files[name]:
                yield f'the file "{name}" that {owner} names has changed'
        if parts == self._parts:
            # Compare only dicts of the same length, since a memo that was saved and loaded again has grown.
            pairs = zip(tables, self._tables, strict=False)
            if any(entries == now.entries and value != now.digest for (entries, value), now in pairs):
                yield f"the code of {owner} has changed (the first values of a dict that it adds to)"
            return
        if python != _PYTHON:
            yield f"Python was {python} and is now {_PYTHON}, so the code of {owner} cannot be compared"
        elif changes := [*_part_changes(parts, self._parts, owner)]:
            yield f"the code of {owner} has changed ({', '.join(changes[:4])}{', ...' * (len(changes) > 4)})"


def _part_changes(old: Mapping[str, Any], new: Mapping[str, Any], owner: str) -> Iterator[str]:
    # Comparing the parts in common is enough: a function that gains or loses a part has itself changed.
    for label in (label for label in new if label in old and repr(old[label]) != repr(new[label])):
        before, now = old[label], new[label]
        if label.startswith("<"):
            same = before[0] == now[0]
            yield label[1:-1] if same else f"{owner}.{label[1:-1]} was {before[0]!r} and is now {now[0]!r}"
        elif isinstance(before, bytes) or isinstance(now, bytes):
            yield label
        else:
            yield f"{label} was {before!r} and is now {now!r}"


def _summary(part: FingerprintPart) -> Any:
    """Return a part's stored form: a number or a short word as it is, and anything else as a digest.

    The plain values are shown in messages. A longer one may be a secret.
    """
    value = part.described
    if value is None or type(value) in (bool, int, float) or value == SECRET:
        return value
    return value if type(value) is str and len(value) <= _SHORT_TEXT else part.digest()[:8]


def _contents_key(part: FingerprintPart) -> tuple[int, bytes]:
    # Each mention of `model.init` makes a new method of the same object.
    owner = part.value.__self__ if type(part.value) is types.MethodType else part.value
    return id(owner), digest(part.described)
