"""A checkpoint stores the options of its file sources, so that `sources.rejected` can open them again."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.definition.nodes import Source
from pipeline.definition.options import Role, roles

_LEFT_OUT = ("name", "max_errors", "storage_options")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def stored_declaration(source: Source, redact: Callable[[str], str]) -> dict[str, Any] | None:
    """The `kind` and `options` of a source of files, or `None` if they hold a secret or an object.

    Local paths are made absolute, and a value from the environment is stored as `${NAME}`.
    """

    def hidden(text: str) -> str:
        if with_environment(stored := redact(text)) != text or re.search(r"://.*[?@]", stored):
            raise ValueError("it may hold a secret")
        return stored

    options = {}
    try:
        for name, option in source.options().items():
            if (value := getattr(source, name)) is not option.default and name not in _LEFT_OUT:
                is_path = Role.PATH in roles(option.annotation)
                options[name] = _map_texts(hidden, _map_texts(_absolute, value) if is_path else value)
    except (ValueError, KeyError):
        return None
    return {"kind": source.kind, "options": options} if "path" in options else None


def with_environment(value: Any) -> Any:
    """A stored `value` with each `${NAME}` replaced. Raises `KeyError` for a variable that is not set."""
    return _map_texts(lambda text: _VARIABLE.sub(lambda found: os.environ[found[1]], text), value)


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.join(os.getcwd(), os.path.expanduser(path))


def _map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_texts(function, key): _map_texts(function, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(function, each) for each in value]
    if value is None or isinstance(value, int | float):
        return value
    raise ValueError("it cannot be stored")
