"""Telling credentials from settings, by their names and by their look."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|_)(secret|pass(word|wd|phrase)|pwd|credentials?|auth(orization)?|cookie"
    r"|(api|access|secret|private|account|license|app|client|subscription)_?key(_id)?)$"
)
_TOKEN_NAME = re.compile(r"(^|_)token$")
_WORD_OF_A_VOCABULARY = re.compile(r"(pad|bos|eos|eot|unk|sep|cls|mask|start|end|stop|special)_token$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=~-]{20,}")
_MAY_BE_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=~-]{12,}|(?i:[\w-]*(secret|password)[\w-]*)")
_URL_PASSWORD = re.compile(r"://[^/@:\s]*:([^/\s]+)@|://([^/@:\s]{16,})@")
_URL_PARAMETER = re.compile(r"[?&;]([\w.-]+)=([^&;#\s]+)")
_SIGNING_PARAMETER = re.compile(r"(?i)x-(amz|goog)-.*|expires|awsaccesskeyid|sig|signature|s[et]|key")
_DEPTH, _WIDTH = 6, 256


def is_secret(name: object, value: object) -> bool:
    """Whether `value` is a credential, going by its `name`. `pad_token` and `sort_key` are settings."""
    if type(name) is not str or type(value) not in (str, bytes):
        return False
    assert isinstance(value, str | bytes)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]", "_", name).lower()
    if _TOKEN_NAME.search(name):
        return len(value) >= 6 and value[:1] not in ("<", "[") and not _WORD_OF_A_VOCABULARY.search(name)
    if name.rpartition("_")[2] == "key" and isinstance(value, str) and _RANDOM.fullmatch(value):
        return True
    return bool(value and _SECRET_NAME.search(name))


def without_credentials(text: str) -> str:
    """`text` without the passwords and signatures of its URLs, but with the rest of their queries."""
    for start, stop in sorted(_credentials(text), reverse=True):
        text = text[:start] + text[stop:]
    return text


def secrets_in(value: Any, name: object = None, depth: int = _DEPTH) -> Iterator[str]:
    """The texts in the value of an option that may be credentials. It errs towards too many."""
    kind = type(value)
    if kind is bytes and is_secret(name, value):
        yield value.decode(errors="replace")
    elif kind is str:
        yield from (value[start:stop] for start, stop in _credentials(value))
        if is_secret(name, value) or (len(value) >= 8 and _MAY_BE_RANDOM.fullmatch(value)):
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
            if name == "storage_options" and type(item) is str and len(item) >= 8 and "://" not in item:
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
        yield from (found.span(found.lastindex or 0) for found in _URL_PASSWORD.finditer(text))
        for found in _URL_PARAMETER.finditer(text):
            if is_secret(found[1], found[2]) or _SIGNING_PARAMETER.fullmatch(found[1]):
                yield found.span(2)
