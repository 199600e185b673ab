"""Stores a run's command line, without secrets or variables' values, for `replay` and `records`."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.builder import Pipeline
from pipeline.checkpoint.secrets import Redaction, secrets_in, secrets_of
from pipeline.cli.arguments import load_pipeline
from pipeline.cli.failures import UsageError
from pipeline.definition.nodes import Definition
from pipeline.storage.paths import Location

FORMAT = 1
_FILE = "command.json"
_SHORTEST_SECRET = 8
_FLOW_ENTRY = r"""([\w-]+)["']?: *["']?([^\s,{}"']+)"""

_Pieces = list[str | dict[str, str]]


class Invocation(NamedTuple):
    """The command line of a run.

    Attributes:
        directory: The working directory, which the paths below are relative to.
        file: The pipeline's YAML file.
        overrides: The `KEY=VALUE` arguments, with the shard as one of them.
        withheld: The keys of the overrides that were not stored, because their values may be secret.
    """

    directory: str
    file: str
    overrides: Sequence[str]
    withheld: Sequence[str] = ()

    def save(self, run_dir: Location, pipe: Definition) -> None:
        variables = pipe.variables or {}
        used = {value: name for name, value in variables.items() if value}
        # The shell may have filled in others, as in `args.token=$TOKEN`.
        others = {
            value: name
            for name, value in os.environ.items()
            if len(value) >= _SHORTEST_SECRET and not os.path.isabs(value)
        }
        redact = Redaction({}, secrets_of(pipe), words=True)
        overrides, withheld = [], []
        for override in self.overrides:
            pieces = _split(override, others | used)
            if _has_secret("\n".join(piece for piece in pieces if isinstance(piece, str)), redact):
                withheld.append(override.partition("=")[0].strip())
            else:
                overrides.append(pieces)
        record = {
            "format": FORMAT,
            "directory": _split(self.directory, used),
            "file": _split(self.file, used),
            "overrides": overrides,
            "withheld": withheld,
            "variables": sorted(variables),
        }
        (run_dir / _FILE).put(json.dumps(record, indent=2).encode(), b"\n", durable=True)

    @classmethod
    def load(cls, run_dir: Location) -> Invocation | None:
        path = run_dir / _FILE
        try:
            record = json.loads(path.read_bytes())
            if record["format"] != FORMAT:
                raise ValueError(f"it has format {record['format']}, and this pipectl reads format {FORMAT}")
            for name in record["variables"]:
                _variable(name)
            overrides = [*map(_join, record["overrides"])]
            return cls(
                _join(record["directory"]), _join(record["file"]), overrides, record.get("withheld", ())
            )
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} cannot be read: {error}") from None

    @classmethod
    def again(cls, run_dir: Location, arguments: argparse.Namespace, command: str, *flags: str) -> Invocation:
        """The run's command line, with the changes in the `arguments` of `add_run`.

        A refusal prints the `command` with its `flags`.
        """
        stored = cls.load(run_dir)
        if arguments.file is not None:
            stored = (stored or cls("", "", []))._replace(directory=os.getcwd(), file=arguments.file)
        elif stored is None:
            raise UsageError(
                f'"pipectl run" did not make {run_dir}: give --file, or call pipe.{command} in Python'
            )
        elif not os.path.isdir(stored.directory) or not os.path.isfile(os.path.join(*stored[:2])):
            raise UsageError(f"the run used {stored.file} in {stored.directory}, which is gone; give --file")
        repeated = {override.partition("=")[0].strip() for override in arguments.overrides}
        if missing := [f"{key}=..." for key in stored.withheld if key not in repeated]:
            raise UsageError(
                "the run was given overrides that may be secret, so it did not store them; give them again: "
                + shlex.join(["pipectl", command, str(run_dir), *missing, *flags])
            )
        return stored._replace(overrides=[*stored.overrides, *arguments.overrides])

    def pipeline(self) -> Pipeline:
        """Load the pipeline. Do that, and run it, in `directory`."""
        return load_pipeline(argparse.Namespace(file=self.file, overrides=self.overrides))


def add_run(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of a command that loads the pipeline of an earlier run."""
    parser.add_argument("folder", metavar="DIR", help="the run's folder or URL")
    text = "change a value, after the run's own changes"
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=text)
    parser.add_argument("--file", help="the pipeline's YAML, if it has moved or was run from Python")


def _has_secret(override: str, redact: Redaction) -> bool:
    """Whether an override holds one of the pipeline's secrets, or looks like one that was replaced later."""
    key, _, value = override.partition("=")
    named = [(key.rpartition(".")[2], value.strip()), *re.findall(_FLOW_ENTRY, value)]
    return redact(value) != value or any(any(secrets_in(text, name)) for name, text in named)


def _split(text: str, names: Mapping[str, str]) -> _Pieces:
    """`text` in pieces, with the value of each variable in `names` replaced by the variable's name."""
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    pieces = re.split(f"({values})", text)
    return [{"variable": names[piece]} if i % 2 else piece for i, piece in enumerate(pieces) if piece]


def _join(pieces: _Pieces) -> str:
    return "".join(piece if isinstance(piece, str) else _variable(piece["variable"]) for piece in pieces)


def _variable(name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"the run used the environment variable {name}; set it to the value that it had")
    return os.environ[name]
