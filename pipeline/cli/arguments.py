"""The arguments that several commands share, and loading the pipeline that they name."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable

from pipeline.builder import Pipeline
from pipeline.checkpoint.address import Address
from pipeline.checkpoint.store import RunFolder
from pipeline.cli.failures import UsageError
from pipeline.config import load
from pipeline.config.imports import put_on_path
from pipeline.storage.paths import Location


def add_pipeline(parser: argparse.ArgumentParser, what: str = "the pipeline's YAML file") -> None:
    parser.add_argument("file", metavar="FILE", help=what)
    text = "change a value in the YAML, such as stages.train.args.lr=3e-4"
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help=text)


def load_pipeline(arguments: argparse.Namespace, more: Iterable[str] = ()) -> Pipeline:
    """Load FILE. Modules are looked for beside it, among those installed, then in the working directory."""
    path = arguments.file
    if os.path.isdir(path):
        inside = os.path.join(path, "pipeline.yaml")
        hint = f'; did you mean "{inside}"?' if os.path.exists(inside) else ""
        raise UsageError(f'"{path}" is a folder, not a YAML file{hint}')
    if not path.endswith((".yaml", ".yml", ".json")):
        from pipeline.sources.file_source import source_for

        if source_for(path):
            raise UsageError(f'"{path}" is data, not a pipeline; "pipectl peek" shows it')
    folder = os.path.dirname(os.path.abspath(path))
    put_on_path(folder)
    if os.getcwd() not in (folder, *sys.path):
        sys.path.append(os.getcwd())
    return load(path, [*arguments.overrides, *more])


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f'must be a whole number of at least 1, not "{text}"')
    return int(text)


def folder_and_step(text: str, step: int | None, what: str) -> tuple[Location, int | None]:
    """As `existing_folder`, for a command that takes a step: as `--step`, or as `RUN@STEP` or `RUN@best`."""
    folder, at = Address.of(text)
    folder = existing_folder(folder.url, what)
    if at is not None and step is not None:
        raise UsageError(f"{text} names a step already, so leave out --step")
    if at == "best":
        return folder, RunFolder(folder, at).chosen().step
    return folder, step if at is None else at


def existing_folder(text: str, what: str) -> Location:
    """The folder or URL that a command was given to read. `what` names it in a refusal."""
    folder, at = Address.of(text)
    if at is not None:
        raise UsageError(f"this command reads a whole run, not one checkpoint; give {folder}")
    try:
        if not folder.is_dir():
            raise UsageError(f"{what} {folder} does not exist")
    except OSError as error:
        raise UsageError(f"{what} cannot be read: {error}") from None
    return folder
