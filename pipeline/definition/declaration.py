"""Everything that a user declares is a `Declaration`: frozen, checked options with their file and line."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from pipeline.definition.docstrings import WithInheritedOptions
from pipeline.definition.options import checked
from pipeline.errors import DefinitionError, did_you_mean
from pipeline.storage.paths import UnusableLocation, locate

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Option(NamedTuple):
    """One option of a declaration. `default` is `dataclasses.MISSING` for a required one."""

    annotation: Any
    default: Any
    positional: bool


class Where(str):
    """A declaration's file and line. One from YAML also knows those of its `options`."""

    options: Mapping[str, str] = types.MappingProxyType({})

    def __reduce__(self) -> tuple[Any, ...]:
        return Where, (str(self),)


def caller() -> Where:
    """The file and line of the nearest caller outside this package."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith((PACKAGE_FOLDER, "<string>"))
        or frame.f_globals.get("__name__") == "dataclasses"
    ):
        frame = frame.f_back
    return Where(f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}")


class _Signature:
    """The signature that `help()` shows for a declaration: its options, without its file and line."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature:
        parameters = inspect.signature(owner.__init__).parameters
        hidden = ("self", owner.place_field)
        return inspect.Signature([parameters[name] for name in parameters if name not in hidden])


@dataclass_transform(field_specifiers=(dataclasses.field,))
class _Frozen:
    """Makes each subclass a dataclass whose fields can be set only once.

    `frozen=True` would compile these methods again for each class, at every start.
    """

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind  # type: ignore[attr-defined]
        text = cls.__doc__
        dataclasses.dataclass(eq=False, repr=False)(cls)
        if text:
            cls.__doc__ = WithInheritedOptions(text)  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name not in self.__dataclass_fields__:  # type: ignore[attr-defined]
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")


class Declaration(_Frozen):
    """A subclass is a dataclass whose annotated fields are its options, each set once. Do not decorate it.

    Give the kind as a class argument, `class Batch(Stage, kind="batch")`. The first field is what the kind's
    key holds in YAML; put the rest after `_: KW_ONLY`. Values are checked against the annotations, then
    `validate` is called.
    """

    __signature__ = _Signature()
    kind: ClassVar[str]
    place_field: ClassVar[str] = "where"
    """The field that holds its file and line. A sink has another, since `where` is one of its options."""
    where: str = dataclasses.field(default="", kw_only=True)

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        if not isinstance(where := named.get(cls.place_field, ""), Where) and (
            type(where) is not str or where
        ):
            message = f'{cls.kind} has no option "{cls.place_field}"; to choose items, add a filter stage'
            raise DefinitionError(message, where=caller(), option=cls.place_field)
        options = cls.options()
        for name in named.keys() - options.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise DefinitionError(
                f'{cls.kind} has no option "{name}"; {did_you_mean(name, options)}',
                where=where or caller(),
                option=name,
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if not getattr(self, self.place_field):
            object.__setattr__(self, self.place_field, caller())
        for name, option in self.options().items():
            value = getattr(self, name)
            if value is not option.default:
                try:
                    object.__setattr__(self, name, checked(value, option.annotation))
                except ValueError as error:
                    raise self.refuse(f"{name} {error}", name) from None
        self.validate()

    def __repr__(self) -> str:
        shown = [
            f"{name}={getattr(self, name)!r:.80}"
            for name, option in self.options().items()
            if getattr(self, name) is not option.default
        ]
        return f"{self.kind}({', '.join(shown)})"

    @classmethod
    @functools.cache
    def options(cls) -> Mapping[str, Option]:
        """The options by name, the positional ones first."""
        hints = typing.get_type_hints(cls, include_extras=True)
        fields = sorted(dataclasses.fields(cls), key=lambda field: bool(field.kw_only))
        return {
            field.name: Option(hints[field.name], field.default, not field.kw_only)
            for field in fields
            if field.name != cls.place_field and field.metadata.get("option", True)
        }

    def validate(self) -> None:
        """Raise `self.refuse(...)` if the options do not go together. Must not touch files."""

    def require_location(self, option: str, what: str) -> None:
        """Refuse an unusable URL in `option`. `what` is its purpose, such as "a cache"."""
        if (path := getattr(self, option)) is not None:
            try:
                locate(path, what)
            except UnusableLocation as error:
                raise self.refuse(error.message, option) from None

    def refuse(self, message: str, option: str | None = None) -> DefinitionError:
        """The error that says this declaration cannot work."""
        return DefinitionError(
            f"{self.kind}: {message}", where=getattr(self, self.place_field), option=option
        )


class Section(Declaration):
    """A group of options that is written as a mapping, in Python as in YAML."""

    described_as: ClassVar[str] = "a mapping"

    @classmethod
    def names_several(cls, holds_mapping: Mapping[str, bool]) -> bool:
        """Whether a mapping is several of these by name, given which of its keys hold a mapping."""
        return False

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, Any]) -> Self:
        options = cls.options()
        if mapping.keys() - {"where"} <= options.keys():
            for name, option in options.items():
                if option.default is dataclasses.MISSING and name not in mapping:
                    raise DefinitionError(
                        f'{cls.kind} needs "{name}"', where=mapping.get("where") or caller()
                    )
        return cls(**mapping)
