"""A JSON Schema of the YAML, for editors, made from the annotations that the loader reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args

from pipeline.builder import Pipeline
from pipeline.config.forms import SECTIONS, SPARE_PREFIX, Form, first_option, forms
from pipeline.definition.declaration import Declaration
from pipeline.definition.docstrings import Docstring
from pipeline.definition.nodes import Definition, Sink
from pipeline.definition.options import DURATION, AtLeast, Role
from pipeline.registry import Category, kinds

JsonSchema = dict[str, Any]
_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}


def json_schema() -> JsonSchema:
    """The schema (draft 7) of a pipeline file, with every kind that is registered or installed."""
    top = _mapping(Pipeline)
    top["properties"] |= {
        "sink": _value(Sink | Sequence[Sink] | None),
        "plugins": _value(str | Sequence[str] | None),
        **{name: _either([_mapping(section), {"type": "null"}]) for name, (_, section) in SECTIONS.items()},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pipectl pipeline",
        **top,
        "patternProperties": {f"^{SPARE_PREFIX}": {}},
        "definitions": {
            **{category: _category(category) for category in get_args(Category)},
            "pipeline": _either([_mapping(Pipeline), _reference("source")]),
            "variable": {"type": "string", "pattern": r"\$\{"},
        },
    }


def _category(category: Category) -> JsonSchema:
    nodes = {kind: _node(node) for kind, node in sorted(kinds(category, plugins=True).items())}
    bare = [kind for kind, node in kinds(category).items() if not _mapping(node)["required"]]
    return _either([*nodes.values(), *([{"enum": sorted(bare)}] if bare else [])])


def _node(declaration: type[Declaration]) -> JsonSchema:
    schema, kind, first = _mapping(declaration), declaration.kind, first_option(declaration)
    held = schema["properties"][first] if first else {"type": "object", "maxProperties": 0}
    schema["properties"][kind] = {"anyOf": [held, {"type": "null"}], "description": schema["description"]}
    if first in schema["required"]:
        schema["anyOf"] = [{"required": [first]}, {"properties": {kind: held}}]
    return {**schema, "title": kind, "required": [kind, *(n for n in schema["required"] if n != first)]}


def _mapping(declaration: type[Declaration]) -> JsonSchema:
    properties, required = {}, []
    for name, (annotation, default, _) in declaration.options().items():
        properties[name] = _value(annotation)
        if default is dataclasses.MISSING:
            required.append(name)
        elif isinstance(default, bool | int | float | str):
            properties[name]["default"] = default
    return {
        "type": "object",
        "description": Docstring.parse(declaration.__doc__).prose,
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _value(annotation: Any) -> JsonSchema:
    choices = [_form(form) for form in forms(annotation)]
    if any(
        choice.get("type") in ("integer", "number", "boolean") or choice.keys() & {"enum", "pattern"}
        for choice in choices
    ):
        choices.append(_reference("variable"))
    return _either(choices)


def _form(form: Form) -> JsonSchema:
    if form.category is not None:
        return _reference(form.category)
    if form.is_a(Definition):
        return _reference("pipeline")
    if form.is_a(Declaration):
        return _mapping(form.base)
    if form.base is Literal:
        return {"enum": list(form.parts)}
    if form.listed:
        parts = form.parts or (Any,)
        if form.base is tuple and form.parts and ... not in parts:
            return {
                "type": "array",
                "items": [*map(_value, parts)],
                "minItems": len(parts),
                "maxItems": len(parts),
            }
        return {"type": "array", "items": _value(parts[0])}
    if form.mapped:
        return {"type": "object", "additionalProperties": _value(form.parts[1] if form.parts else Any)}
    if form.base is str and Role.DURATION in form.marks:
        return {"type": "string", "pattern": f"^{DURATION.pattern}$"}
    if form.base is float and Role.DURATION in form.marks:
        return {"type": "number", "exclusiveMinimum": 0}
    if form.base in _TYPES:
        bounds = [mark.minimum for mark in form.marks if isinstance(mark, AtLeast)]
        return {"type": _TYPES[form.base], **({"minimum": max(bounds)} if bounds else {})}
    if Role.PATH in form.marks:
        return {"type": "string"}
    return {"type": "string", "pattern": "^.+:.+$"} if form.imported and form.base is not Any else {}


def _reference(name: str) -> JsonSchema:
    return {"$ref": f"#/definitions/{name}"}


def _either(choices: list[JsonSchema]) -> JsonSchema:
    distinct = [choice for i, choice in enumerate(choices) if choice not in choices[:i]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
