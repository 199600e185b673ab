"""Keeping the values of environment variables out of what a run writes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

_LONG = 8
"""A value of this length is not part of another word, or the same as a name, by chance."""


class Redaction:
    """Replaces each variable's value by `${NAME}`: a long one anywhere, and with `words`, a short one where
    it stands as a word. A long value is also known as messages, URLs, paths and graphs spell it.
    """

    def __init__(self, variables: Mapping[str, str], *, words: bool) -> None:
        self._names = {
            spelling: name
            for name, value in variables.items()
            for spelling in _spellings(value)
            if len(spelling) >= _LONG or (words and value and spelling == value)
        }
        patterns = [
            re.escape(value) if len(value) >= _LONG else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
            for value in sorted(self._names, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns))

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"${{{self._names[found[0]]}}}", text) if self._names else text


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
