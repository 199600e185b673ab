"""Keeping secrets, and the values of environment variables, out of what a run writes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

from pipeline.checkpoint.secrets import is_secret, secrets_in, without_credentials
from pipeline.definition.declaration import Declaration
from pipeline.definition.options import Role, roles

_LONG = 8
"""A value of this length is not part of another word, or the same as a name, by chance."""

_HIDDEN = "<secret>"


class Redaction:
    """Replaces each variable's value by `${NAME}`, and each of `secrets` by `<secret>`.

    A long one is replaced anywhere, also as messages, URLs, paths and graphs spell it. With `words`, so is a
    short one where it stands as a word, and URLs lose their credentials.
    """

    def __init__(self, variables: Mapping[str, str], secrets: Iterable[str] = (), *, words: bool) -> None:
        self._words = words
        hidden = dict.fromkeys(secrets, _HIDDEN) | {
            value: f"${{{name}}}" for name, value in variables.items()
        }
        self._marks = {
            spelling: mark
            for value, mark in hidden.items()
            for spelling in _spellings(value)
            if len(spelling) >= _LONG or (words and value and spelling == value)
        }
        patterns = [
            re.escape(value) if len(value) >= _LONG else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
            for value in sorted(self._marks, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns))

    def __call__(self, text: str) -> str:
        text = self._pattern.sub(lambda found: self._marks[found[0]], text) if self._marks else text
        return without_credentials(text) if self._words else text


def secrets_of(declaration: Declaration) -> Iterator[str]:
    """The texts that may be credentials in the options of a pipeline, and of everything declared in it."""
    for name, option in declaration.options().items():
        value = getattr(declaration, name)
        for each in value if type(value) is tuple else [value]:
            if issubclass(type(each), Declaration):
                yield from secrets_of(each)
            elif (
                name != "name" and each is not option.default and Role.SOURCE not in roles(option.annotation)
            ):
                yield from secrets_in(each, name)


def secrets_of_environment() -> Iterator[str]:
    """Libraries take credentials from there, and may repeat them in their errors."""
    for name, value in os.environ.items():
        if len(value) >= _LONG and not os.path.isabs(value) and is_secret(name, value):
            yield value


def _spellings(value: str) -> set[str]:
    raw = os.fsencode(value)
    # Inside a longer string, `repr` may quote the other way.
    quoted = {repr(value)[1:-1], repr(value + '"')[1:-2], repr(raw)[2:-1], json.dumps(value)[1:-1]}
    return {
        value,
        value.strip(),
        os.path.normpath(value),
        quote(raw),
        quote(raw, ""),
        unquote(value),
        re.sub(r"\W+", ".", value).strip("."),
        *quoted,
    }
