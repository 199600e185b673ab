"""Picks the command, and turns what it raises into a message and an exit status."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from pipeline.cli import messages
from pipeline.cli.commands import COMMANDS
from pipeline.cli.failures import USAGE, report
from pipeline.cli.signals import handling
from pipeline.errors import did_you_mean


def parse(argv: Sequence[str] | None) -> argparse.Namespace | int:
    """The arguments, with their command loaded; or the exit status, if help or an error has been shown."""
    try:
        return _parse(list(sys.argv[1:] if argv is None else argv))
    except SystemExit as leaving:
        return int(leaving.code or 0)


def execute(arguments: argparse.Namespace) -> int:
    with messages.showing(arguments.verbose), handling() as arguments.signals:
        try:
            status: int = arguments.execute(arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return 128 + int(arguments.signals.received or signal.SIGINT)
        except Exception as error:
            return report(error)
    return status


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] == ["--version"]:
        from importlib.metadata import distributions

        print(
            "pipectl", next((each.version for each in distributions(name="pipectl-jax")), "(not installed)")
        )
        raise SystemExit
    if words[:1] in ([], ["-h"], ["--help"], ["help"]):
        print(_overview(), file=sys.stdout if words else sys.stderr)
        raise SystemExit(0 if words else USAGE)
    name = words[0]
    if name not in COMMANDS:
        is_file = name.endswith((".yaml", ".yml"))
        hint = f'did you mean "pipectl run {name}"?' if is_file else did_you_mean(name, COMMANDS)
        messages.say(f'error: there is no command "{name}"; {hint}')
        raise SystemExit(USAGE)
    parser = parser_for(name)
    parser.set_defaults(words=words)
    return parser.parse_intermixed_args(words[1:])


def parser_for(name: str) -> argparse.ArgumentParser:
    command = importlib.import_module(f"pipeline.cli.commands.{name}")
    parser = argparse.ArgumentParser(f"pipectl {name}", description=command.__doc__, allow_abbrev=False)
    command.configure(parser)
    parser.add_argument(
        "-v",
        "--verbose",
        action="count",
        default=0,
        help="show more detail; -vv also shows debug lines and whole tracebacks",
    )
    parser.set_defaults(execute=command.execute)
    return parser


def _overview() -> str:
    commands = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return (
        "usage: pipectl COMMAND ...\n\nAn async data-pipeline runtime for JAX.\n\n"
        f'{commands}\n\n"pipectl COMMAND --help" lists its options; "pipectl --version" gives the version.'
    )
