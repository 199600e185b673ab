"""`Identity` holds the facts that a position stores about its pipeline, and decides if a run may resume."""

from __future__ import annotations

import enum
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.checkpoint.contents import Contents
from pipeline.checkpoint.facts import LIMIT, Changeable, Facts, Members, digest, fact_name, is_digest, plain
from pipeline.checkpoint.fingerprint.code import Code, StageCode
from pipeline.checkpoint.fingerprint.walker import SECRET
from pipeline.checkpoint.secrets import is_secret, without_credentials
from pipeline.data.chunk import Position
from pipeline.data.position import LANES
from pipeline.errors import ChangedError, StageError

_VERSION = "#version"
_RESTORE = ".#restore"
_DATA_FACT = r"\.(number of files|size of .*|digest of the files.*|length|contents|#sample)$"
_SHOWN = 12
logger = logging.getLogger("pipeline")


class ChangeKind(enum.Enum):
    """What has changed, which decides whether a run can go on."""

    GROWTH = "a limit, or the data of a source that expects more, which may always grow"
    CODE = "a stage's code, or something that it refers to"
    ACCEPTABLE = "args, a changeable option, a cache's version, or data that may be only a copy"
    DATA = "the data, which can change only between epochs"
    RESTORE = "the weights that training starts from"
    NEWER_RESTORE = "the weights in the same restore folder, as when the run there has gone on"
    FIXED = "something that positions depend on"


class Difference(NamedTuple):
    """One way in which a pipeline differs from a stored one.

    `detail` follows `text` in a refusal, but is never stored, since it could be secret.
    """

    kind: ChangeKind
    text: str
    stage: str | None = None
    """The name of the node that has changed, or a name that starts with that and a dot."""
    detail: str = ""
    option: Mapping[str, Any] | None = None
    """For a changeable option: the `stage`, the `option`, and what it `was` and is `now`, if known."""


class Identity:
    """Everything that decides a pipeline's output. Making one fingerprints the code.

    Args:
        facts: From `Plan.identity`.
        redact: Hides secrets in a text.
        source: The name of the pipeline's source.
        progress: Gives the step of a position.
        accept_changes: Whether the user allows a resume over changes that positions do not depend on.
    """

    def __init__(
        self,
        facts: Facts,
        redact: Callable[[str], str],
        source: str,
        progress: Callable[[Position], int],
        accept_changes: bool,
    ) -> None:
        self._redact = redact
        self._source = source
        self._progress = progress
        self._accept_changes = accept_changes
        self.changes: list[dict[str, Any]] = []
        """The changes that this run and the earlier ones went on with."""
        self._accepted: list[Difference] = []
        self._code = {name: StageCode(value) for name, value in facts.items() if isinstance(value, Code)}
        self._contents = {name: value for name, value in facts.items() if isinstance(value, Contents)}
        self._options = {name: value for name, value in facts.items() if isinstance(value, Changeable)}
        self._members = {name: value for name, value in facts.items() if isinstance(value, Members)}
        special = Code | Contents | Changeable | Members
        self._plain = {name: value for name, value in facts.items() if not isinstance(value, special)}
        self._plain |= {name: each.value for name, each in self._options.items() if each.value is not None}
        self._removed: dict[str, list[str]] = {}
        """The pipelines that each source once had. Their facts stay stored, in case they come back."""
        self._removed_facts: Facts = {}

    def prepare(self) -> None:
        """Take the costly digests now, before the run can change the values that they cover.

        Only a run that saves checkpoints calls it.
        """
        for contents in self._contents.values():
            contents.prepare()
        for code in self._code.values():
            code.prepare()

    def close(self) -> None:
        """After the run: note what its own functions changed, so that the next run is not refused for it."""
        for code in self._code.values():
            code.note_own_changes()

    def stored(self, longest: int) -> dict[str, Any]:
        """The entries of a position or checkpoint that `check` reads.

        A value that is over `longest` characters, or may hold a secret, is stored as its digest.
        """
        stored: Facts = {_VERSION: 2}
        for name, value in self._comparable().items():
            shown = repr(value)
            is_kept = len(shown) <= longest and self._redact(shown) == shown
            name = name if self._redact(name) == name else _without_file_name(name)
            stored[name] = value if is_kept or name.endswith((LIMIT, _RESTORE)) else digest(value)
        stored |= {name: each.stored() for name, each in (self._code | self._contents).items()}
        for name, members in self._members.items():
            stored[name] = {"names": list(members.names), "removed": self._removed.get(name, [])}
        return {"identity": self._removed_facts | stored, "changes": self.changes}

    def _comparable(self) -> Facts:
        facts = {name: _without_secret(name, value) for name, value in self._plain.items()}
        for name, code in self._code.items():
            facts |= {_argument(name, key): value for key, value in code.args.items()}
        return facts

    def check(self, record: Mapping[str, Any], what: str, failed: str | None, advice: str) -> bool:
        """Raise `ChangedError` unless the run may go on from `record`. Returns whether a limit grew.

        The code of the stage that `failed` in the last run may be edited. `what` names the record in
        messages, and `advice` is for a change that is not accepted.
        """
        changes, grew = self.allowed_changes(record, what, failed, advice)
        self.changes = list(record.get("changes", ()))
        self._accepted = []
        for each in changes:
            if record.get("finished") and not grew:
                logger.warning("the run has finished, so its output stays as it is although %s", each.text)
                continue
            logger.warning("going on although %s", each.text)
            self._accepted.append(each)
            step = self._progress(record["position"])
            self.changes.append({"step": step, "change": each.text, **(each.option or {})})
        return grew

    def withdraw_changes(self) -> None:
        """Take the changes that `check` has accepted off the list, since the run could not go on."""
        del self.changes[len(self.changes) - len(self._accepted) :]

    def from_first_change(self, nodes: Sequence[str]) -> Sequence[str]:
        """The names in `nodes` from the first for which `check` has accepted a change."""
        firsts = (
            next((i for i, node in enumerate(nodes) if _is_of(node, each)), 0) for each in self._accepted
        )
        return nodes[min(firsts, default=len(nodes)) :]

    def allowed_changes(
        self, record: Mapping[str, Any], what: str, failed: str | None, advice: str
    ) -> tuple[list[Difference], bool]:
        """As `check`, but return the changes too, and neither report nor record them."""
        differences = self.differences(record["identity"])
        grew = any(each.kind is ChangeKind.GROWTH for each in differences)
        is_over = bool(record.get("finished")) and not grew
        # An unfinished run has weights of its own, so it does not matter that the folder has newer ones.
        harmless = (ChangeKind.GROWTH,) if is_over else (ChangeKind.GROWTH, ChangeKind.NEWER_RESTORE)
        changes = [each for each in differences if each.kind not in harmless]
        acceptable = [
            ChangeKind.CODE,
            ChangeKind.ACCEPTABLE,
            *[ChangeKind.DATA] * (grew and self._is_between_epochs(record)),
        ]
        if fatal := [each for each in changes if each.kind not in acceptable]:
            raise ChangedError(
                f"{what} belongs to a different pipeline: {listed(fatal)}. {_remedy(fatal)}{advice}"
            )
        if not self._accept_changes and not all(_is_code_of(failed, each) for each in changes):
            if is_over:
                raise ChangedError(
                    f"{what} is of a run that finished before these changes: {listed(changes)}. {advice}"
                )
            raise ChangedError(
                f"the pipeline has changed since {what} was saved: {listed(changes)}. To go on from the "
                "same place, with old and new results mixed, give accept_changes=True or --accept-changes. "
                f"Otherwise: {advice[0].lower()}{advice[1:]}",
                acceptable=True,
            )
        return changes, grew

    def _is_between_epochs(self, record: Mapping[str, Any]) -> bool:
        position = record["position"]
        states = [each.get(self._source, (0, None)) for each in position.get(LANES, {0: position}).values()]
        return all(within is None and epoch == record["identity"]["epochs.limit"] for epoch, within in states)

    def differences(self, stored: Mapping[str, Any]) -> list[Difference]:
        """How this pipeline differs from the one that gave `stored`. Call it before any reading."""
        hidden = {_without_file_name(name): name for name in self._plain}
        stored = {hidden.get(name, name): value for name, value in stored.items()}
        found, unshared = self._member_differences(stored)
        stored = {name: value for name, value in stored.items() if name not in unshared}
        found += self._restore_differences(stored)
        if _VERSION in stored:
            current = self._comparable()
            for name, code in self._code.items():
                changes = code.changes_since(stored[name], _owner(name)) if name in stored else ()
                found += [Difference(ChangeKind.CODE, change, code.code.stage) for change in changes]
        else:
            current = dict(self._plain)
            found += self._version_1_differences(stored, current)
        arguments = tuple(f"{_owner(name)}.args." for name in self._code)
        given = {_argument(n, k): v for n, code in self._code.items() for k, v in code.code.args.items()}
        for name in (name for name in {**stored, **current} if name not in unshared):
            old, new = stored.get(name), current.get(name)
            is_optional = name.rpartition(".")[2].startswith("#") or name.endswith(".code")
            if _VERSION not in stored and not is_digest(old):
                old, new = _without_secret(name, old), _without_secret(name, new)
            if name in self._contents or name.endswith(_RESTORE) or digest(old) == digest(new):
                continue
            if is_optional and (name not in stored or name not in current):
                continue
            is_raised = name.endswith(LIMIT) and old is not None and (new is None or new > old)
            if is_raised or self._is_steps(name):
                kind = ChangeKind.GROWTH
            else:
                is_setting = name in self._options or name.startswith(arguments) or name.endswith(".version")
                is_data = re.search(_DATA_FACT, name)
                kind = (
                    ChangeKind.ACCEPTABLE if is_setting else ChangeKind.DATA if is_data else ChangeKind.FIXED
                )
            text = self._redact(_in_words(name.removesuffix(LIMIT), old, new))
            value = given.get(name, new)
            is_hidden = text.endswith(" has changed") and type(value) in (str, int, float)
            detail = self._redact(f" to {_shown(value)}") if is_hidden else ""
            found.append(Difference(kind, text, name, detail, self._option_change(name, old, new)))
        return [*found, *self._contents_differences(stored, found, unshared)]

    def _is_steps(self, name: str) -> bool:
        """Whether a fact is `steps` of `train`, which may also shrink. That stage refuses a past step."""
        owner, found, _ = name.rpartition(f".steps{LIMIT}")
        return bool(found) and owner + _RESTORE in self._plain

    def _option_change(self, name: str, old: Any, new: Any) -> dict[str, Any] | None:
        if (fact := self._options.get(name)) is None:
            return None
        values = {"was": old, "now": new}
        is_shown = not is_digest(old) and self._redact(repr(values)) == repr(values)
        return {"stage": fact.stage, "option": fact.option, **(values if is_shown else {})}

    def _member_differences(self, stored: Mapping[str, Any]) -> tuple[list[Difference], set[str]]:
        """How each source's list of pipelines has changed, and the facts that are not to be compared."""
        found: list[Difference] = []
        unshared = set(self._members)
        facts = {*stored, *self._comparable(), *self._contents, *self._members}
        for name, members in sorted(self._members.items()):
            # An earlier release stored no names, and its positions tell the pipelines apart by their order.
            if not isinstance(earlier := stored.get(name), dict):
                found += self._changes_without_members(name, stored) if earlier else ()
                continue
            owner, before, now = name.rpartition(".")[0], earlier["names"], list(members.names)
            known = [*before, *earlier["removed"]]
            self._removed[name] = [each for each in known if each not in now]
            prefixes = {f"{owner}.{each}.": each for each in sorted({*known, *now}, key=len, reverse=True)}
            for fact in facts:
                member = next((each for prefix, each in prefixes.items() if fact.startswith(prefix)), None)
                if member is not None and (member in known) != (member in now):
                    unshared.add(fact)
                    if fact in stored:
                        self._removed_facts[fact] = stored[fact]
            if _unnamed(before) != _unnamed(now):
                detail = ", and a pipeline without a name must keep its place (its weight may become 0)"
                found.append(Difference(ChangeKind.FIXED, _list_change(name, before, now), detail=detail))
            elif before != now:
                found.append(Difference(ChangeKind.ACCEPTABLE, _list_change(name, before, now)))
        return found, unshared

    def _changes_without_members(self, members: str, stored: Mapping[str, Any]) -> Iterator[Difference]:
        """Refuse other options for a source whose position, from an earlier release, lacks the old ones."""
        owner = members.rpartition(".")[0]
        for name, option in self._options.items():
            if name.rpartition(".")[0] == owner and digest(stored.get(name)) != digest(option.value):
                detail = ", which is possible only once this release has saved the run unchanged"
                yield Difference(ChangeKind.FIXED, f"{name} has changed", detail=detail)

    def _contents_differences(
        self, stored: Mapping[str, Any], found: Sequence[Difference], unshared: Collection[str]
    ) -> Iterator[Difference]:
        for name, contents in self._contents.items():
            owner, _, fact = name.rpartition(".")
            # Reading the data to compare it is pointless once its names or sizes differ.
            known = any(each.kind is ChangeKind.DATA and each.text.startswith(f"{owner}.") for each in found)
            if name in unshared or (fact.startswith("#") and (known or name not in stored)):
                continue
            if change := contents.change_since(stored.get(name)):
                kind = ChangeKind.DATA if change.certain else ChangeKind.ACCEPTABLE
                kind = ChangeKind.GROWTH if change.is_growth else kind
                yield Difference(kind, f"{owner}.{fact.removeprefix('#')}: {change.message}")

    def _restore_differences(self, stored: Mapping[str, Any]) -> Iterator[Difference]:
        """Yield a difference if the `restore` option now gives other weights than the run began with.

        Its fact holds checksums of the path and of the weights. The current fact is replaced by the stored
        one, so that later checkpoints keep the first run's value.
        """
        for name, old in stored.items():
            if name.endswith(_RESTORE) and name in self._plain:
                new, self._plain[name] = self._plain[name], old
                if new is not None and (old is None or old[1] != new[1]):
                    kind = ChangeKind.NEWER_RESTORE if old and old[0] == new[0] else ChangeKind.RESTORE
                    yield Difference(
                        kind, f"{_owner(name)}.restore has other weights than the run began with"
                    )

    def _version_1_differences(self, stored: Mapping[str, Any], current: Facts) -> Iterator[Difference]:
        """Yield the changes in code since a format 1 record. Its other facts are added to `current`."""
        from pipeline.checkpoint.facts_version_1 import CODE, VALUE, code_facts

        digests: dict[str, tuple[Any, str]] = {}
        for name, code in self._code.items():
            current |= {_argument(name, key): plain(value) for key, value in code.code.args.items()}
            for fact, value in code_facts(_owner(name), code.code):
                if fact.endswith((CODE, VALUE)):
                    digests[fact] = value, code.code.stage
                else:
                    current[fact] = value
        for fact, (value, stage) in digests.items():
            if stored.get(fact, value) != value:
                subject, _, noun = fact.rpartition(".")
                yield Difference(ChangeKind.CODE, f"the {noun.lstrip('#')} of {subject} has changed", stage)


def _owner(name: str) -> str:
    return name.rpartition(".#")[0].removesuffix(".init")


def _without_file_name(fact: str) -> str:
    """The name of a fact, with a digest for any file's name in it, which may be a variable's value."""
    owner, size_of, file = fact.partition(".size of ")
    return f"{owner}{size_of}{digest(file)}" if size_of else fact


def _argument(name: str, key: str) -> str:
    return fact_name(f"{_owner(name)}.args", key)


def _without_secret(name: str, value: Any) -> Any:
    """Return a fact's value with its credentials removed, since they may change between two runs."""
    if isinstance(value, dict):
        return {key: _without_secret(key, item) for key, item in value.items()}
    if is_secret(name.rpartition(".")[2], value):
        return SECRET
    return without_credentials(value) if isinstance(value, str) else value


def _in_words(name: str, old: Any, new: Any) -> str:
    name = name.replace(".#", ".")
    binary = isinstance(new, list) and any(isinstance(item, bytes) for item in new)
    if binary or is_digest(old) or is_digest(new):
        return f"{name} has changed"
    if isinstance(old, dict) and isinstance(new, dict) and len(repr([old, new])) > 160:
        old, new = list(old.items()), list(new.items())
    if isinstance(old, list) and isinstance(new, list) and len(repr([old, new])) > 160:
        return _list_change(name, old, new)
    return f"{name} was {_shown(old)} and is now {_shown(new)}"


def _unnamed(labels: Sequence[str]) -> list[str]:
    """The labels that are only places in the list. A pipeline that moved there would get another's cursor."""
    return [label for place, label in enumerate(labels) if label == str(place)]


def _list_change(name: str, old: Sequence[Any], new: Sequence[Any]) -> str:
    changes = {"no longer has": _missing(old, new), "now has": _missing(new, old)}
    parts = [f"{label} {_some(items)}" for label, items in changes.items() if items]
    return f"{name} {' and '.join(parts) or 'is in another order'}"


def _missing(items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    known = set(map(repr, others))
    return [item for item in items if repr(item) not in known]


def _some(items: Sequence[Any]) -> str:
    return ", ".join(map(_shown, items[:3])) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def _shown(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.200}"


def failed_stage(error: BaseException | None) -> str | None:
    """The stage that raised `error`. Its code may be edited before the next run."""
    return error.stage if isinstance(error, StageError) else None


def _is_of(stage: str | None, change: Difference) -> bool:
    # The code of a sink is named after its stage.
    return f"{change.stage}.".startswith(f"{stage}.")


def _is_code_of(stage: str | None, change: Difference) -> bool:
    return change.kind is ChangeKind.CODE and _is_of(stage, change)


def listed(differences: Sequence[Difference]) -> str:
    texts = [each.text + each.detail for each in differences]
    # Other stages bring other options, which need no listing.
    texts = [text for text in texts if text.startswith("stages ")] or texts
    return "; ".join(texts[:_SHOWN]) + f"; and {len(texts) - _SHOWN} more" * (len(texts) > _SHOWN)


def _remedy(differences: Sequence[Difference]) -> str:
    if any(each.text.startswith("stages ") for each in differences):
        return "A stage whose function was renamed keeps its place if its option name is the old name. "
    if all(each.kind in (ChangeKind.RESTORE, ChangeKind.NEWER_RESTORE) for each in differences):
        return "A run that has a checkpoint goes on from that, so restore could not take effect. "
    return "No position can be carried over such a change. "
