"""Show a pipeline's stages, and which of them are fused into one loop. It opens no data."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.checkpoint.secrets import Redaction
from pipeline.cli import wording
from pipeline.cli.arguments import add_pipeline, load_pipeline
from pipeline.cli.messages import show
from pipeline.definition.declaration import Declaration
from pipeline.definition.functions import function_name, is_async
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Definition, Source
from pipeline.engine.workers.stage_group import fuses
from pipeline.sources.filesystem.data_file import without_secrets

_LISTED = 6


class _Box(NamedTuple):
    name: str
    text: str
    inputs: list[_Chain]


class _BoxGroup(NamedTuple):
    """Boxes that run together, and where."""

    boxes: list[_Box]
    runs: str


class _Chain(NamedTuple):
    title: str
    groups: list[_BoxGroup]


def configure(parser: argparse.ArgumentParser) -> None:
    add_pipeline(parser)
    parser.add_argument(
        "--format", choices=["text", "mermaid"], default="text", help="how to draw it (default: text)"
    )


def execute(arguments: argparse.Namespace) -> int:
    pipe = load_pipeline(arguments)
    chain = _GraphBuilder(pipe.variables or {}).chain(pipe, pipe.name or arguments.file)
    lines = _text(chain, "") if arguments.format == "text" else ["flowchart TD", *_mermaid(chain, "n")]
    for line in lines:
        show(line)
    return 0


class _GraphBuilder:
    """Describes a pipeline as boxes. Graphs get shared, so mappings' values and secrets are left out."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._redact = Redaction(variables, words=False)

    def chain(self, pipe: Definition, title: str, options: Declaration | None = None) -> _Chain:
        nodes = [pipe.source, *pipe.stages]
        runs: list[list[int]] = []
        for i, node in enumerate(nodes):
            last = nodes[i - 1]
            if isinstance(node, ItemStage) and isinstance(last, ItemStage) and fuses(last, node):
                runs[-1].append(i)
            else:
                runs.append([i])
        names = pipe.names()
        groups = [
            _BoxGroup([self._box(nodes[i], names[i]) for i in run], _runs([nodes[i] for i in run]))
            for run in runs
        ]
        settings = self._options(options or pipe, ("source", "stages", "name"))
        return _Chain(self._hidden(f"{title} ({settings})" if settings else title), groups)

    def _box(self, node: Declaration, name: str) -> _Box:
        inputs, skipped = [], ["name", "workers", "runner"]
        for option in node.options():
            value = getattr(node, option)
            source = getattr(value, "source", None) if isinstance(value, Declaration) else None
            if isinstance(value, tuple) and value and isinstance(value[0], Definition):
                inputs += [self.chain(inner, inner.name or str(i)) for i, inner in enumerate(value)]
                skipped.append(option)
            elif isinstance(source, Source):
                inner = Definition(source, stages=getattr(value, "stages", ()))
                inputs.append(self.chain(inner, option, value))
                skipped.append(option)
        return _Box(name, self._hidden(f"{node.kind}({self._options(node, skipped)})"), inputs)

    def _options(self, declaration: Declaration, skipped: Any) -> str:
        return ", ".join(
            self._value(value) if option.positional else f"{name}={self._value(value)}"
            for name, option in declaration.options().items()
            if name not in skipped and (value := getattr(declaration, name)) is not option.default
        )

    def _value(self, value: Any) -> str:
        if isinstance(value, Declaration):
            return f"{value.kind}({self._options(value, ())})"
        if isinstance(value, Mapping):
            return f"{{{', '.join(map(str, value))}}}"
        if isinstance(value, tuple | list):
            return f"[{', '.join([*map(self._value, value[:_LISTED]), *['...'] * (len(value) > _LISTED)])}]"
        if isinstance(value, str):
            return self._hidden(value).removeprefix(os.getcwd() + os.sep)
        if value is None or isinstance(value, bool):
            return "null" if value is None else str(value).lower()
        return str(value) if isinstance(value, int | float) else function_name(value)

    def _hidden(self, text: str) -> str:
        return without_secrets(self._redact(text))


def _runs(nodes: list[Any]) -> str:
    """How a group of stages runs, such as "fused, 4 threads"."""
    first = nodes[0]
    if not isinstance(first, ItemStage):
        return ""
    counts = [node.workers for node in nodes]
    kind = "task" if is_async(first.function()) else first.runner
    plural = f"{kind}es" if kind.endswith("s") else f"{kind}s"
    if "auto" in counts:
        workers = f"{plural} (auto)"
    else:
        workers = f"{max(counts)} {plural}" if max(counts) > 1 else "" if kind == "thread" else f"1 {kind}"
    return ", ".join(filter(None, ["fused" * (len(nodes) > 1), workers]))


def _text(chain: _Chain, indent: str) -> Iterator[str]:
    yield indent + wording.columns([[chain.title]], "")[0]
    boxes, rows = [], []
    for group in chain.groups:
        for i, box in enumerate(group.boxes):
            mark = "-" if len(group.boxes) == 1 else "/" if not i else "\\" if box is group.boxes[-1] else "|"
            boxes.append(box)
            rows.append(
                (f"{mark} {box.name}", box.text + (f"  [{group.runs}]" if group.runs and not i else ""))
            )
    for box, line in zip(boxes, wording.columns(rows, indent + "  "), strict=True):
        yield line
        for inner in box.inputs:
            yield from _text(inner, indent + "      ")


def _mermaid(chain: _Chain, prefix: str) -> Iterator[str]:
    """A chain's boxes are PREFIX_0, PREFIX_1 and so on."""
    numbers = itertools.count()
    edges = []
    for group in chain.groups:
        ids = [f"{prefix}_{next(numbers)}" for _ in group.boxes]
        if group.runs:
            yield f'  subgraph {ids[0]}_group["{_escaped(group.runs)}"]'
        for box, own in zip(group.boxes, ids, strict=True):
            yield f'  {"  " * bool(group.runs)}{own}["{_escaped(box.name)}<br>{_escaped(box.text)}"]'
        if group.runs:
            yield "  end"
        for box, own in zip(group.boxes, ids, strict=True):
            for i, inner in enumerate(box.inputs):
                yield from _mermaid(inner, f"{own}_{i}")
                last = sum(len(each.boxes) for each in inner.groups) - 1
                edges.append(f'  {own}_{i}_{last} -->|"{_escaped(inner.title)}"| {own}')
    yield from edges
    yield from (f"  {prefix}_{i - 1} --> {prefix}_{i}" for i in range(1, next(numbers)))


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or c in " _.,=()/-" else f"#{ord(c)};" for c in text)
