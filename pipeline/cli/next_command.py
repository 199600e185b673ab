"""The command that goes on after `pipectl run` was refused, failed or stopped."""

from __future__ import annotations

import itertools
import json
import re
import shlex
from collections.abc import Sequence

from pipeline.checkpoint.address import Address
from pipeline.definition.nodes import Definition
from pipeline.errors import ChangedError
from pipeline.storage.paths import Location
from pipeline.tracing.errors import NumericsError

_ACCEPT = "--accept-changes"


def resuming(words: Sequence[str]) -> str:
    """`words` are those of the run's command, with its `--run-dir`."""
    return f"to go on from the last checkpoint: {_command(words)}"


def after_refusal(error: ChangedError, words: Sequence[str], folder: Location) -> str | None:
    """The line that says how to go on with the changes, or `None` if no command can."""
    if error.start_from is not None:
        kept = _without(_without(words, "--run-dir"), "--from")
        fork = [
            "--from",
            error.start_from,
            "--run-dir",
            str(_beside(folder, Address.of(error.start_from).at)),
        ]
        return f"to roll back: {_command(_accepting([*kept, *fork]))}"
    return f"to go on with the changes: {_command(_accepting(words))}" if error.acceptable else None


def skipping(error: NumericsError, words: Sequence[str], pipe: Definition) -> str:
    """The line that says how to go back to the last checkpoint and leave out the batches of `error`."""
    index = next(i for i, stage in enumerate(pipe.stages) if stage.trains)
    name = pipe.names()[1 + index]
    key = f"stages.{name if re.fullmatch(r'[A-Za-z_-]+', name) else index}.skip_batches="
    kept = [word for word in words if not word.startswith(key)]
    override = key + json.dumps(error.skip_batches)
    what = "that batch" if error.step else "those batches"
    return f"to roll back and skip {what}: {_command(_accepting([*kept, override]))}"


def _command(words: Sequence[str]) -> str:
    return shlex.join(["pipectl", *words])


def _accepting(words: Sequence[str]) -> list[str]:
    return [*(word for word in words if word != _ACCEPT), _ACCEPT]


def _without(words: Sequence[str], option: str) -> list[str]:
    """`words` without an option and its value."""
    pairs = itertools.pairwise(["", *words])
    return [word for before, word in pairs if option not in (before, word.partition("=")[0])]


def _beside(folder: Location, step: object) -> Location:
    """A folder that does not exist yet, for a run that starts from `step`."""
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (folder.with_name(f"{folder.name}-from-{step}{suffix}") for suffix in suffixes)
    return next(each for each in names if not each.exists())
