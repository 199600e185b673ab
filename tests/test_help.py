"""`help()` on each public name explains its arguments and gives an example."""

import ast
import importlib
import inspect
import pydoc
import runpy
import types
from pathlib import Path

import pytest

from pipeline import Pipeline, sinks
from pipeline.definition.declaration import Declaration
from pipeline.extend import ItemStage

ROOT = Path(__file__).parent.parent
reference = types.SimpleNamespace(**runpy.run_path(ROOT / "docs/reference/generate.py"))


def public_names():
    for module in map(importlib.import_module, reference.MODULES):
        for name in module.__all__:
            if not reference.is_alias(thing := getattr(module, name)):
                yield f"{module.__name__}.{name}", thing
    for category in ("source", "stage", "sink"):
        for name, kind in reference.built_in(category).items():
            yield f"{category}.{name}", kind
    for name, section in reference.sections().items():
        yield f"section.{name}", section


PUBLIC = dict(public_names())


def parameters(function):
    names = inspect.signature(function).parameters.keys() - {"self", "where"}
    return {name for name in names if not name.startswith("_")}


def arguments(thing):
    if inspect.isfunction(thing):
        return parameters(thing)
    if issubclass(thing, Declaration):
        return set(thing.options())
    return parameters(reference.constructor(thing)) if reference.constructor(thing) else set()


def faults(name, thing, needed, needs_example):
    doc = reference.own_doc(thing)
    if not doc.prose:
        yield f"{name} has no docstring"
    if missing := needed - {key.lstrip("*") for key in (*doc.arguments, *doc.attributes)}:
        yield f"{name} does not explain {', '.join(sorted(missing))}"
    if needs_example and not doc.example:
        yield f"{name} has no example"
    # As a function's body, since an example may use `await`, `yield` and `return`.
    ast.parse("async def example():\n " + (doc.example or "pass").replace("\n", "\n "))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_explained(name):
    thing = PUBLIC[name]
    is_class = isinstance(thing, type)
    if is_class and issubclass(thing, BaseException):
        found = [*faults(name, thing, set(), needs_example=False)]
    else:
        fields = reference.fields(thing) if is_class else []
        found = [*faults(name, thing, {*arguments(thing), *fields}, needs_example=True)]
    if is_class and name.startswith(tuple(reference.MODULES)):
        for key, member in reference.members(thing).items():
            needed = set() if isinstance(member, property) else parameters(member)
            found += faults(f"{name}.{key}", member, needed, needs_example=False)
    assert not found, "; ".join(found)


@pytest.mark.parametrize(
    ("thing", "option"),
    [
        (Pipeline.map, "max_errors"),
        (Pipeline.run_sync, "run_dir"),
        (Pipeline.trace, "check_numerics"),
        (sinks.jsonl, "name"),
    ],
)
def test_help_shows_inherited_options(thing, option):
    assert f"    {option}: " in pydoc.render_doc(thing, renderer=pydoc.plaintext)


def test_help_on_your_own_stage_adds_the_inherited_options_to_yours():
    class Scale(ItemStage, kind="scale"):
        """Multiplies each item.

        Args:
            factor: What to multiply by.
            workers: One is enough.

        Example:
            pipe.then(Scale(2))
        """

        factor: float

    doc = reference.own_doc(Scale)
    assert list(doc.arguments)[:2] == ["factor", "workers"]
    assert doc.arguments.keys() == Scale.options().keys()
    assert doc.arguments["workers"] == "One is enough."
    assert (doc.prose, doc.example) == ("Multiplies each item.", "pipe.then(Scale(2))")
