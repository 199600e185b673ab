"""Public docstrings as data, so that `help()`, the JSON Schema and the reference all show the same text."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

_INDENT = " " * 4
_SECTION = re.compile(r"(?m)^(Args|Attributes|Example):\n((?:(?: .*)?(?:\n|\Z))*)")
_ENTRY = re.compile(r"(?m)^(\*{0,2}\w+): (.*(?:\n .*)*)")


class Docstring(NamedTuple):
    """A docstring: prose, then any of the indented sections `Args:`, `Attributes:` and `Example:`."""

    prose: str
    arguments: Mapping[str, str]
    attributes: Mapping[str, str]
    example: str

    @classmethod
    def parse(cls, text: str | None) -> Docstring:
        text = inspect.cleandoc(text or "")
        sections = {title: textwrap.dedent(body).strip() for title, body in _SECTION.findall(text)}
        return cls(
            prose=_SECTION.sub("", text).strip(),
            arguments=dict(_ENTRY.findall(sections.get("Args", ""))),
            attributes=dict(_ENTRY.findall(sections.get("Attributes", ""))),
            example=sections.get("Example", ""),
        )

    def completed(self, names: Container[str], others: Iterable[str | None]) -> Docstring:
        """Return a copy with an `Args:` entry for each of `names` that any of `others` explains.

        This docstring's own entries win, then those of the earliest of `others`.
        """
        arguments = dict(self.arguments)
        for other in others:
            for name, meaning in Docstring.parse(other).arguments.items():
                if name in names:
                    arguments.setdefault(name, meaning)
        return self._replace(arguments=arguments)

    def __str__(self) -> str:
        sections = {
            "Args": "\n".join(f"{name}: {meaning}" for name, meaning in self.arguments.items()),
            "Attributes": "\n".join(f"{name}: {meaning}" for name, meaning in self.attributes.items()),
            "Example": self.example,
        }
        filled = [f"{title}:\n{textwrap.indent(body, _INDENT)}" for title, body in sections.items() if body]
        return "\n\n".join([self.prose, *filled])


class WithInheritedOptions:
    """A declaration's `__doc__`: its own text, with the `Args:` of its base classes added when it is read."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __get__(self, instance: object, owner: type) -> str:
        inherited = [base.__doc__ for base in owner.__mro__[1:]]
        return str(Docstring.parse(self._text).completed(vars(owner)["__dataclass_fields__"], inherited))
