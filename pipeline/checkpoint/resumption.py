"""Whether a run may go on from a stored position, given how its pipeline has changed since."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pipeline.checkpoint.identity import ChangeKind, Difference, Identity
from pipeline.data.chunk import Position
from pipeline.errors import ChangedError, StageError

_SHOWN = 12
logger = logging.getLogger("pipeline")


class Resumption:
    """`source` is the name of the pipeline's source, and `progress` gives the step of a position.

    `changes` are those that this run and the earlier ones went on with.
    """

    def __init__(
        self, identity: Identity, source: str, progress: Callable[[Position], int], accept_changes: bool
    ) -> None:
        self._identity = identity
        self._source = source
        self._progress = progress
        self._accept_changes = accept_changes
        self.changes: list[dict[str, Any]] = []

    def stored(self, longest: int) -> dict[str, Any]:
        """The keys of a position or checkpoint that `check` reads."""
        return {"identity": self._identity.stored(longest), "changes": self.changes}

    def check(self, record: Mapping[str, Any], what: str, failed: str | None, advice: str) -> bool:
        """Raise `ChangedError` unless the run may go on from `record`. Returns whether a limit grew.

        The code of the stage that `failed` in the last run may be edited. `what` names the record in
        messages, and `advice` is for a change that is not accepted.
        """
        differences = self._identity.differences(record["identity"])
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
                f"{what} belongs to a different pipeline: {_listed(fatal)}. {_remedy(fatal)}{advice}"
            )
        if not self._accept_changes and not all(_is_code_of(failed, each) for each in changes):
            if is_over:
                raise ChangedError(
                    f"{what} is of a run that finished before these changes: {_listed(changes)}. {advice}"
                )
            raise ChangedError(
                f"the pipeline has changed since {what} was saved: {_listed(changes)}. To go on from the "
                "same place, with old and new results mixed, give accept_changes=True or --accept-changes. "
                f"Otherwise: {advice[0].lower()}{advice[1:]}",
                acceptable=True,
            )
        self.changes = list(record.get("changes", ()))
        for each in () if is_over else changes:
            logger.warning("going on although %s", each.text)
            self.changes.append({"step": self._progress(record["position"]), "change": each.text})
        return grew

    def _is_between_epochs(self, record: Mapping[str, Any]) -> bool:
        epoch, within = record["position"].get(self._source, (0, None))
        return within is None and epoch == record["identity"]["epochs.limit"]


def failed_stage(error: BaseException | None) -> str | None:
    return error.stage if isinstance(error, StageError) else None


def _is_code_of(stage: str | None, change: Difference) -> bool:
    # The code of a sink is named after its stage.
    return change.kind is ChangeKind.CODE and f"{change.stage}.".startswith(f"{stage}.")


def _listed(differences: Sequence[Difference]) -> str:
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
