"""Writes the reference pages beside this file from the code: `make reference`."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import typing
from pathlib import Path

from pipeline import Pipeline
from pipeline.cli.commands import COMMANDS
from pipeline.cli.program import parser_for
from pipeline.config.forms import SECTIONS
from pipeline.definition.declaration import Declaration
from pipeline.definition.options import Role, expectation, roles
from pipeline.device.options import Evaluate
from pipeline.registry import kinds

NOTICE = "Generated from the code by `make reference`."
MODULES = [
    "pipeline",
    "pipeline.events",
    "pipeline.tracing",
    "pipeline.testing",
    "pipeline.extend",
    "pipeline.prometheus",
    "runners",
]
# What other parts of pipectl need of a public class, and users do not.
UNPROMISED = {
    "Context": {"feed", "redact_name", "tracing"},
    "DeviceWorker": {"announce", "idle"},
    "IndexedReader": {"upcoming"},
    "Stage": {"absorb", "bound", "prepare"},
}
MADE_BY_PIPECTL = {"Run", "Server"}


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def own_doc(thing):
    """Its own docstring, not one that it inherits or that `dataclasses` made up."""
    text = vars(thing).get("__doc__") if isinstance(thing, type) else thing.__doc__
    made_up = isinstance(thing, type) and (text or "").startswith(f"{thing.__name__}(")
    return inspect.cleandoc(text) if text and not made_up else ""


def options(declaration):
    rows = []
    for name, (annotation, default, positional) in declaration.options().items():
        marked = roles(annotation)
        takes = "a source" if Role.SOURCE in marked else expectation(annotation)
        shown = "required" if default is dataclasses.MISSING else f"`{json.dumps(default)}`"
        change = "may grow" if Role.LIMIT in marked else "may change" if Role.TUNING in marked else ""
        rows.append([f"`{name}`" + " (first)" * (positional and not rows), takes, shown, change])
    return table(["Option", "Takes", "Default", "On a resume"], rows)


def yaml_page():
    parts = [
        "# Options",
        f"{NOTICE} The names are the same in [YAML](../yaml.md) and in Python. In YAML, a kind's key holds "
        "its first option.",
        "## pipeline",
        options(Pipeline),
    ]
    for name, section in {**{key: cls for key, (_, cls) in SECTIONS.items()}, "evaluate": Evaluate}.items():
        parts += [f"## {name}", own_doc(section), options(section)]
    for category in ("source", "stage", "sink"):
        parts.append(f"## {category.capitalize()}s")
        for name, kind in sorted(kinds(category).items()):
            if kind.__module__.startswith("pipeline."):
                parts += [f"### {name}", own_doc(kind), options(kind)]
    return parts


def cli_page():
    parts = ["# Commands", f"{NOTICE} [The command line](../cli.md) explains them."]
    for name in COMMANDS:
        parser, rows = parser_for(name), []
        for action in parser._actions:
            if action.help is not argparse.SUPPRESS and action.dest != "help":
                value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
                value = " or ".join(action.choices) if action.choices else value
                rows.append(
                    [f"`{' '.join([', '.join(action.option_strings), value]).strip()}`", action.help or ""]
                )
        parts += [f"## {name}", inspect.cleandoc(parser.description), table(["Argument", "Meaning"], rows)]
    return parts


def call(name, function):
    """A signature without annotations, whose spelling differs between Pythons."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    prefix = "await " if inspect.iscoroutinefunction(function) else ""
    return prefix + name + re.sub(r"<[^=]*?>(?=[,)])", "...", text)


def members(cls):
    for name, member in vars(cls).items():
        if name.startswith("_") or name in {"validate", *UNPROMISED.get(cls.__name__, ())}:
            continue
        if isinstance(member, property):
            yield f"- `{name}` {' '.join(own_doc(member).split())}".rstrip()
        elif inspect.isfunction(member):
            yield f"- `{call(name, member)}` {' '.join(own_doc(member).split())}".rstrip()


def describe(name, thing):
    if inspect.isfunction(thing):
        return [f"`{call(name, thing)}`", own_doc(thing)]
    if not isinstance(thing, type) or typing.get_origin(thing):
        return ["A type for annotations."]
    fields = [each.name for each in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    fields = [] if issubclass(thing, Declaration) else fields or getattr(thing, "_fields", [])
    made = "__init__" in vars(thing) and not fields and not getattr(thing, "_is_protocol", False)
    return [
        f"`{call(name, thing.__init__)}`"
        if made and not issubclass(thing, Declaration) and name not in MADE_BY_PIPECTL
        else "",
        own_doc(thing),
        "Fields: " + ", ".join(f"`{field}`" for field in fields) + "." if fields else "",
        "\n".join(members(thing)),
    ]


def python_page():
    parts = [
        "# Python",
        f"{NOTICE} These names, and the sources, stages and sinks under [Options](options.md), are public "
        "and will keep working. Every other name may change.",
    ]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", own_doc(module)]
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                parts += [f"### {name}", *describe(name, thing)]
    return parts


def pages():
    made = {"options.md": yaml_page(), "commands.md": cli_page(), "python.md": python_page()}
    return {
        Path(__file__).with_name(name): "\n\n".join(filter(None, parts)) + "\n"
        for name, parts in made.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
