"""This module tells credentials from settings, and keeps them out of everything that a run writes."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from pipeline.definition.declaration import Declaration
from pipeline.definition.options import Role, roles

_LONG = 8
"""A value with at least this many characters is unlikely to occur by chance in another word or a name."""

_HIDDEN = "<secret>"
# These are compiled on first use, since compiling them all would slow every start.
_SECRET_NAME = (
    r"(^|_)(secret|pass(word|wd|phrase)|pwd?|credential|auth(orization)?|cookie"
    r"|(api|access|secret|private|account|license|app|client|subscription)_?key(_id)?)(s|_value)?$"
)
_SECRET_NUMBER_NAME = r"(^|_)(secret|pass(word|wd)|api_?key)$"
_TOKEN_NAME = r"(^|_)token$"
_WORD_OF_A_VOCABULARY = r"(pad|bos|eos|eot|unk|sep|cls|mask|start|end|stop|special)_token$"
_TOKEN = r"(?a)((Bearer|Basic|Token) )?\w[!-~]{5,}"
_ACCESS_TOKEN_NAME = r"(^|(^|_)(access|api|auth|bearer|refresh|session|hf|hub)_)token$"
_SHORTEST_OTHER_TOKEN = 14
_RANDOM = r"(?=.*\d)(?=.*[A-Za-z])[\w+=~-]{20,}"
_MAY_BE_RANDOM = r"(?=.*\d)(?=.*[A-Za-z])[\w+=~-]{12,}|(?i:[\w-]*(secret|password)[\w-]*)"
_URL_PASSWORD = r"://[^/@:\s]*:([^/\s]+)@|://([^/@:\s]{16,})@"
_URL_PARAMETER = r"[?&;]([\w.-]+)=([^&;#\s]+)"
_SIGNING_PARAMETER = r"(?i)x-(amz|goog)-.*|expires|awsaccesskeyid|sig|signature|s[et]|key"
_KEY_IN_A_PATH = r"(?<=[/:])(?=[\w-]*[a-z])(?=[\w-]*[A-Z])[\w-]{24,}(?=/|$)"
_CONNECTION_FIELD = r"(?i)(?:^|[ ;])(?:password|pwd|(?:account|sharedaccess)key)=([^;\s]+)"
_DEPTH, _WIDTH = 6, 256


class Redaction:
    """Replaces each variable's value by `${NAME}`, and each of `secrets` by `<secret>`.

    Call it with a text. A long value is replaced anywhere, also when quoted or escaped as in a message, a URL
    or a path. With `words`, so is a short value that stands as a whole word, and URLs lose their credentials.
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
    """The credentials in environment variables. Libraries read them, and may repeat them in their errors."""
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


def is_secret(name: object, value: object) -> bool:
    """Whether `value` is a credential, going by its `name`. `pad_token` and `sort_key` are settings."""
    if type(name) is not str or type(value) not in (str, bytes, int):
        return False
    name = _in_lower_case(name)
    if isinstance(value, int):  # YAML reads a password of digits as a number.
        return bool(re.search(_SECRET_NUMBER_NAME, name))
    assert isinstance(value, str | bytes)
    text = os.fsdecode(value)
    if re.search(_TOKEN_NAME, name):
        may_be = re.search(_ACCESS_TOKEN_NAME, name) or len(text) >= _SHORTEST_OTHER_TOKEN
        return bool(may_be and re.fullmatch(_TOKEN, text) and not re.search(_WORD_OF_A_VOCABULARY, name))
    if name.rpartition("_")[2] == "key" and re.fullmatch(_RANDOM, text):
        return True
    return bool(text and re.search(_SECRET_NAME, name))


def _in_lower_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]", "_", name).lower()


def without_credentials(text: str) -> str:
    """`text` without the passwords and signatures of its URLs and connection strings."""
    for start, stop in sorted(set(_credentials(text)), reverse=True):
        text = text[:start] + text[stop:]
    return text


def secrets_in(value: Any, name: object = None, depth: int = _DEPTH) -> Iterator[str]:
    """The texts in the value of an option that may be credentials. It errs towards too many."""
    kind = type(value)
    if kind in (bytes, int) and is_secret(name, value):
        yield str(value) if kind is int else value.decode(errors="replace")
    elif kind is str:
        yield from (value[start:stop] for start, stop in _credentials(value))
        if "://" in value:  # A webhook has its key in its path.
            yield from re.findall(_KEY_IN_A_PATH, value)
        is_token = (
            type(name) is str and re.search(_TOKEN_NAME, _in_lower_case(name)) and re.fullmatch(_TOKEN, value)
        )
        if is_secret(name, value) or (len(value) >= 8 and (is_token or re.fullmatch(_MAY_BE_RANDOM, value))):
            yield value
            if scheme := re.fullmatch(r"(?:Bearer|Basic|Token) (.+)", value):
                yield scheme[1]
    elif depth and kind is functools.partial:
        yield from secrets_in([value.args, value.keywords], None, depth - 1)
    elif depth and issubclass(kind, list | tuple):
        for item in value[:_WIDTH]:
            yield from secrets_in(item, name, depth - 1)
    elif depth and (fields := _fields(value)) and len(fields) <= _WIDTH:
        for key, item in list(fields.items()):
            is_long = type(item) is str and len(item) >= 8 and "://" not in item
            if is_long and (name == "storage_options" or is_secret(name, item)):
                yield item
            yield from secrets_in(item, key, depth - 1)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    kind = type(value)
    if issubclass(kind, dict):
        return value  # type: ignore[no-any-return]
    if kind.__name__.endswith(("Namespace", "Config", "Settings")) or hasattr(kind, "__dataclass_fields__"):
        return getattr(value, "__dict__", None)
    return None


def _credentials(text: str) -> Iterator[tuple[int, int]]:
    if "://" in text:
        yield from (found.span(found.lastindex or 0) for found in re.finditer(_URL_PASSWORD, text))
        for found in re.finditer(_URL_PARAMETER, text):
            if is_secret(found[1], found[2]) or re.fullmatch(_SIGNING_PARAMETER, found[1]):
                yield found.span(2)
    if "=" in text:
        yield from (found.span(1) for found in re.finditer(_CONNECTION_FIELD, text))
