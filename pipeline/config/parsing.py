"""From the bytes of a YAML file to a tree, with its merges done and its repeated keys refused."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning
from ruamel.yaml.reader import ReaderError

from pipeline.config.tree import Origin, Scalar, Tree, YamlEntry, YamlList, YamlMapping
from pipeline.errors import DefinitionError, did_you_mean

_MOST_VALUES = 1_000_000
_MOST_BYTES = 16 << 20
_TAG = "tag:yaml.org,2002:"
_TAGGED = re.compile(r"(&\S+\s+)?!")
_OPENING, _CLOSING = ("\u201c", "\u201e", "\u2018"), ("\u201c", "\u201d", "\u2019")
_HARD_SPACE = "the line has a non-breaking space; type an ordinary one"
# Between two words it may be meant. Here it stands where YAML needs a separator, or would have stripped one.
_STRAY_HARD_SPACE = re.compile("^-?\xa0|:\xa0|\xa0#|\xa0$")
_ADVICE = {
    r"^ *\t": "indent with spaces, not tabs",
    "\xa0": _HARD_SPACE,
    "^```": "remove this line, which is Markdown",
    r"[{\[,].*(?<![\"'])\$\{": "inside {...} or [...], put quotes around a value that has ${...}",
    r"[\s\[,]\*[*./]": "put quotes around a value that starts with *",
    r":\s+[,?%@](\s|$)": "put quotes around a value that is a punctuation mark",
    r'"[^"]*\\': "in double quotes a backslash starts an escape; use single quotes or /",
    r"^\s*(- )?\w+(:[^\s]|\s*=)": 'a key is followed by a colon and a space, as in "key: value"',
}


def parse_file(path: str | os.PathLike[str]) -> Tree:
    """The document in a file. Raises `DefinitionError`."""
    name = os.path.expanduser(path)
    data = _read(name)
    folder = os.path.dirname(os.path.abspath(name))

    def origin(line: int) -> Origin:
        return Origin(f"{name}:{line}", folder)

    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise origin(line).refuse("this line is not UTF-8 text; save the file as UTF-8") from None
    return parse(text.removesuffix("\x1a"), origin)


def _read(name: str) -> bytes:
    try:
        with open(name, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except FileNotFoundError:
        folder, base = os.path.split(name)
        others = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        hint = did_you_mean(base, [other for other in others if other.endswith((".yaml", ".yml"))])
        hint = f"; {hint}" if hint.endswith("?") else ""
        raise DefinitionError(f'the file "{name}" does not exist{hint}') from None
    except OSError as error:
        raise DefinitionError(f'"{name}" cannot be read: {error.strerror}') from None
    if len(data) > _MOST_BYTES:
        raise DefinitionError(f'"{name}" is too large to be a pipeline; is it a data file?')
    return data


def parse(text: str, origin: Callable[[int], Origin]) -> Tree:
    """The document in `text`. `origin` is given a line's number."""
    text = re.sub(r"\r\n?", "\n", text)
    try:
        documents = _compose(text)
        trees = [_Converter(text, origin).convert(document) for document in documents]
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, origin) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"YAML cannot hold the character U+{error.character:04X}; save the file as UTF-8 text"
        raise origin(line).refuse(message) from None
    except RecursionError:
        raise origin(1).refuse("the values are nested too deeply") from None
    trees = [tree for tree in trees if not isinstance(tree, Scalar) or tree.text or not tree.plain]
    if len(trees) > 1:
        raise trees[1].origin.refuse('a second document starts here, after "---"; a file holds one pipeline')
    return trees[0] if trees else Scalar("", True, origin(1))


def _compose(text: str) -> list[Any]:
    """YAML allows a tab wherever it does not indent, but the parser does not, so those become spaces."""
    while True:
        try:
            with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):
                return list(YAML(typ="safe", pure=True).compose_all(text))
        except MarkedYAMLError as error:
            at = error.problem_mark.index if error.problem_mark else len(text)
            before, after = text[:at].rpartition("\n")[2], text[at:].partition("\n")[0]
            if not after.startswith("\t") or (not before.strip() and after.lstrip()[:1] not in ("", "#")):
                raise
            blank = len(after) - len(after.lstrip())
            text = text[:at] + " " * blank + text[at + blank :]


def _syntax_error(error: MarkedYAMLError, text: str, origin: Callable[[int], Origin]) -> DefinitionError:
    lines = text.rstrip("\n").split("\n")
    problem, context = error.problem_mark or error.context_mark, error.context_mark
    unclosed = "simple key" in (error.context or "") or "end of stream" in (error.problem or "")
    number = min((context if context and unclosed else problem).line, len(lines) - 1)
    # A key that one of these follows is read as text, and the parser notices only on a later line.
    earlier = next((n for n in reversed(range(number)) if lines[n].strip()[:1] not in ("", "#")), number)
    if re.match(r"[\s-]*[\w-]+:\xa0", lines[earlier]):
        return origin(earlier + 1).refuse(_HARD_SPACE)
    message = f"this is not valid YAML: {error.problem}"
    if context and context.line < number and "flow" in error.context:
        message += f" (in the brackets opened on line {context.line + 1})"
    advice = next((advice for sign, advice in _ADVICE.items() if re.search(sign, lines[number])), None)
    if advice is None and re.search("mapping values are not allowed|<block end>", error.problem or ""):
        advice = "line up the keys of a mapping, put a space after each colon, and quote a value that has one"
    return origin(number + 1).refuse(f"{message}; {advice}" if advice else message)


class _Converter:
    """Turns ruamel's nodes into a tree, and limits how far aliases may expand it."""

    def __init__(self, text: str, origin: Callable[[int], Origin]) -> None:
        self._text = text
        self._origin = origin
        self._open: set[int] = set()
        self._done: dict[int, tuple[Tree, int]] = {}
        self._count = 0

    def convert(self, node: Any) -> Tree:
        origin = self._origin(node.start_mark.line + 1)
        if id(node) in self._open:
            raise origin.refuse("this value contains an alias of itself")
        if id(node) in self._done:
            tree, size = self._done[id(node)]
            self._count += size
            if self._count > _MOST_VALUES:
                raise origin.refuse(f"aliases expand this file to more than {_MOST_VALUES:,} values")
            return tree
        before, self._count = self._count, self._count + 1
        self._open.add(id(node))
        tree = self._new_tree(node, origin)
        self._open.remove(id(node))
        self._done[id(node)] = tree, self._count - before
        return tree

    def _new_tree(self, node: Any, origin: Origin) -> Tree:
        tagged = _TAGGED.match(self._text, node.start_mark.index) is not None
        tag = str(node.tag).removeprefix(_TAG) if tagged else None
        if tag not in (None, "str", "int", "float", "bool", "null", "seq", "map"):
            raise origin.refuse(f'the tag "{tag}" is not supported; name a Python object as module:name')
        if isinstance(node, MappingNode):
            return self._mapping(node, origin)
        if not isinstance(node, ScalarNode):
            return YamlList(tuple(map(self.convert, node.value)), origin)
        plain = not node.style if tag is None else tag != "str"
        if plain and node.value.startswith(_OPENING) and node.value[1:].endswith(_CLOSING):
            raise origin.refuse(f'{node.value} has typographic quotes; type straight ones, as in "text"')
        if plain and _STRAY_HARD_SPACE.search(node.value):
            raise origin.refuse(_HARD_SPACE)
        whole = tag == "float" and node.value.lstrip("+-").isdigit()
        return Scalar(f"{node.value}.0" if whole else node.value, plain, origin)

    def _mapping(self, node: Any, origin: Origin) -> YamlMapping:
        entries: dict[str, YamlEntry] = {}
        for key_node, value_node in node.value:
            key, value = self.convert(key_node), self.convert(value_node)
            if not isinstance(key, Scalar):
                raise key.origin.refuse("a key must be text; put quotes around a value that starts with {")
            if key.plain and "\xa0" in key.text:
                raise key.origin.refuse(_HARD_SPACE)
            if key.text in entries:
                first = entries[key.text].key.origin.where
                raise key.origin.refuse(f'the key "{key.text}" is repeated; it is also at {first}')
            entries[key.text] = YamlEntry(key, value)
        if "<<" in entries and entries["<<"].key.plain:
            key, merged = entries.pop("<<")
            for mapping in merged.items if isinstance(merged, YamlList) else [merged]:
                if not isinstance(mapping, YamlMapping):
                    raise key.origin.refuse("<< takes a mapping or a list of them, such as *defaults")
                entries.update(
                    {name: entry for name, entry in mapping.entries.items() if name not in entries}
                )
        return YamlMapping(entries, origin)
