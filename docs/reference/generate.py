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
from pipeline.definition.docstrings import Docstring
from pipeline.definition.options import Role, expectation, roles
from pipeline.device.options import Evaluate, Restore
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
MADE_BY_PIPECTL = {"Run", "Server", "Trace"}


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def own_doc(thing):
    """Its docstring. A class's must be its own, and not one that `dataclasses` made up."""
    if not isinstance(thing, type):
        return Docstring.parse(inspect.getdoc(thing))
    text = thing.__doc__ or ""
    return Docstring.parse("" if text.startswith(f"{thing.__name__}(") else text)


def one_line(text):
    return " ".join(text.split())


def entries(title, meanings):
    rows = [[f"`{name}`", one_line(meaning)] for name, meaning in meanings.items()]
    return table([title, "Meaning"], rows) if rows else ""


def example(doc):
    return f"```python\n{doc.example}\n```" if doc.example else ""


def explained(thing):
    doc = own_doc(thing)
    return [doc.prose, entries("Argument", doc.arguments), entries("Attribute", doc.attributes), example(doc)]


def options(declaration):
    """A declaration's prose, a table of its options, and its example."""
    doc = own_doc(declaration)
    rows = []
    declared = declaration.options()
    positional_names = [name for name, option in declared.items() if option.positional]
    for name in dict.fromkeys([*positional_names, *doc.arguments, *declared]):
        annotation, default, positional = declared[name]
        marked = roles(annotation)
        title = f"`{name}`" + " (first)" * (positional and not rows)
        takes = "a source" if Role.SOURCE in marked else expectation(annotation)
        shown = "required" if default is dataclasses.MISSING else f"`{json.dumps(default)}`"
        changes = {
            Role.LIMIT: "may grow",
            Role.TUNING: "may change",
            Role.CHANGEABLE: "if accepted",
        }
        change = next((text for role, text in changes.items() if role in marked), "")
        rows.append([title, one_line(doc.arguments.get(name, "")), takes, shown, change])
    return [doc.prose, table(["Option", "Meaning", "Takes", "Default", "On a resume"], rows), example(doc)]


def sections():
    return {
        **{name: section for name, (_, section) in SECTIONS.items()},
        "evaluate": Evaluate,
        "restore": Restore,
    }


def built_in(category):
    known = sorted(kinds(category).items())
    return {name: kind for name, kind in known if kind.__module__.startswith("pipeline.")}


def yaml_page():
    parts = [
        "# Options",
        f"{NOTICE} The names are the same in [YAML](../yaml.md) and in Python. In YAML, a kind's key holds "
        "its first option.",
        "## pipeline",
        *options(Pipeline),
    ]
    for name, section in sections().items():
        parts += [f"## {name}", *options(section)]
    for category in ("source", "stage", "sink"):
        parts.append(f"## {category.capitalize()}s")
        for name, kind in built_in(category).items():
            parts += [f"### {name}", *options(kind)]
    return parts


def cli_page():
    parts = ["# Commands", f"{NOTICE} [The command line](../yaml.md#the-command-line) explains them."]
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
    """The public methods and properties that the class itself defines, by name."""
    hidden = {"validate", *UNPROMISED.get(cls.__name__, ())}
    return {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith("_") and name not in hidden
        if isinstance(member, property) or inspect.isfunction(member)
    }


def fields(cls):
    """The fields of a dataclass or a named tuple. A declaration's fields are its options instead."""
    if issubclass(cls, Declaration):
        return []
    names = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return [name for name in names or getattr(cls, "_fields", []) if not name.startswith("_")]


def constructor(cls):
    """The `__init__` that users call, if the class has one of its own."""
    if fields(cls) or issubclass(cls, Declaration) or getattr(cls, "_is_protocol", False):
        return None
    return None if cls.__name__ in MADE_BY_PIPECTL else vars(cls).get("__init__")


def is_alias(thing):
    return not inspect.isfunction(thing) and (not isinstance(thing, type) or typing.get_origin(thing))


def describe(name, thing):
    if is_alias(thing):
        return ["A type for annotations."]
    if inspect.isfunction(thing):
        return [f"`{call(name, thing)}`", *explained(thing)]
    parts = [f"`{call(name, constructor(thing))}`" if constructor(thing) else "", *explained(thing)]
    for key, member in members(thing).items():
        signature = "" if isinstance(member, property) else f"`{call(key, member)}`"
        parts += [f"#### {name}.{key}", signature, *explained(member)]
    return parts


def python_page():
    parts = [
        "# Python",
        f"{NOTICE} These names, and the sources, stages and sinks under [Options](options.md), are public "
        "and will keep working. Every other name may change.",
    ]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", own_doc(module).prose]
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
