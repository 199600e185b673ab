"""The report's HTML and SVG: elements that escape their text, tables, charts and the graph of stages."""

from __future__ import annotations

import html
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from pipeline.cli.messages import printable
from pipeline.events.graphs import GraphNode

Point = tuple[int, float]
_COLOURS = 6
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 340, 160, 50, 20, 8
_BOX_WIDTH, _BOX_HEIGHT, _COLUMN, _ROW, _LETTERS = 150, 42, 180, 56, 19


class Markup(str):
    """A string that is already HTML. Any other string is escaped."""

    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An HTML element. Attributes, and children other than `Markup`, are escaped. Use `class_` for class."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items()
    )
    inside = "".join(child if isinstance(child, Markup) else _escaped(child) for child in children)
    return Markup(f"<{name}{written}>{inside}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    top = tag("tr", *(tag("th", title) for title in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", top, *body), class_="wide")


def _escaped(value: object) -> str:
    return html.escape(printable(f"{value:.1f}" if isinstance(value, float) else str(value)))


class Curve:
    """Any number of points in bounded memory. Thinning keeps the highest and the lowest of each stretch."""

    _MOST = 1200

    def __init__(self) -> None:
        self._stretches: list[tuple[Point, Point]] = []
        self._length = self._filled = 1
        self.last: Point | None = None
        self.not_finite = 0

    def add(self, step: int, value: float) -> None:
        point = self.last = step, value
        if not math.isfinite(value):
            self.not_finite += 1
        elif self._filled < self._length:
            self._stretches[-1] = _extremes(*self._stretches[-1], point)
            self._filled += 1
        else:
            if 2 * len(self._stretches) >= self._MOST:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches, self._length = [_extremes(*a, *b) for a, b in pairs], 2 * self._length
            self._stretches.append((point, point))
            self._filled = 1

    def points(self) -> list[Point]:
        return sorted({point for stretch in self._stretches for point in stretch})


def _extremes(*points: Point) -> tuple[Point, Point]:
    return min(points, key=lambda point: point[1]), max(points, key=lambda point: point[1])


def chart(title: str, curves: Mapping[str, Curve], changed: Collection[int]) -> Markup:
    """Curves by step, with a dashed line at each `changed` step. The legend gives their last values."""
    lines = [curve.points() for curve in curves.values()]
    legend = [
        tag(
            "span",
            f"{name} {curve.last[1]:.4g}" + f" ({curve.not_finite:,} not finite)" * bool(curve.not_finite),
            class_=f"c{number % _COLOURS}",
        )
        for number, (name, curve) in enumerate(curves.items())
        if curve.last is not None
    ]
    picture = tag(
        "svg", *_plot(lines, changed), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title
    )
    return tag("figure", tag("figcaption", tag("b", title), *legend), picture)


def _plot(lines: Sequence[Sequence[Point]], changed: Collection[int]) -> Iterator[Markup]:
    if not (points := [point for line in lines for point in line]):
        return
    steps, values = zip(*points, strict=True)
    first, last, low, high = min(steps), max(steps), min(values), max(values)
    right, floor = _WIDTH - _MARGIN, _HEIGHT - _BOTTOM

    def place(step: int, value: float) -> tuple[float, float]:
        across = (step - first) / (last - first) if last > first else 0.5
        up = (value - low) / (high - low) if high > low else 0.5
        return _LEFT + across * (right - _LEFT), floor - up * (floor - _MARGIN)

    digits = 3 if high - low > 0.02 * abs(high) else 6
    for value in {low, (low + high) / 2, high}:
        y = place(first, value)[1]
        yield tag("line", x1=_LEFT, x2=right, y1=y, y2=y)
        yield tag("text", f"{value:.{digits}g}", x=_LEFT - 5, y=y + 3, text_anchor="end")
    for step, anchor in {first: "start", last: "end"}.items():
        yield tag("text", f"{step:,}", x=place(step, low)[0], y=_HEIGHT - 5, text_anchor=anchor)
    for x in sorted(place(step, low)[0] for step in changed if first <= step <= last):
        yield tag("line", x1=x, x2=x, y1=_MARGIN, y2=floor, class_="change")
    for number, line in enumerate(lines):
        places, colour = [place(*point) for point in line], f"c{number % _COLOURS}"
        yield tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places), class_=colour)
        if len(places) < 30:
            yield from (tag("circle", cx=x, cy=y, r=2, class_=colour) for x, y in places)


def graph(nodes: Sequence[GraphNode], captions: Mapping[str, str], marked: str | None) -> Markup:
    """The stages as SVG, from left to right, with each sub-pipeline in a row of its own.

    The last node is the pipeline's end, and the one named `marked` is highlighted.
    """
    inputs = {node.name: node.inputs for node in nodes}
    cells: dict[str, tuple[int, int]] = {}
    rows, waiting = 0, [(nodes[-1].name, 0, False)]
    while waiting:
        name, depth, branches = waiting.pop()
        rows += branches
        cells[name] = depth, rows
        fresh = [each for each in inputs[name] if each not in cells]
        waiting += [(each, depth + 1, each != fresh[0]) for each in reversed(fresh)]
    deepest = max(depth for depth, _ in cells.values())
    corners = {
        name: ((deepest - depth) * _COLUMN + 1, row * _ROW + 1) for name, (depth, row) in cells.items()
    }
    shapes = []
    for name, (x, y) in corners.items():
        for left, top in (corners[each] for each in inputs[name]):
            start, end, bend = top + _BOX_HEIGHT // 2, y + _BOX_HEIGHT // 2, (left + _BOX_WIDTH + x) // 2
            curve = f"M{left + _BOX_WIDTH},{start} C{bend},{start} {bend},{end} {x},{end} m-5,-4 l5,4 l-5,4"
            shapes.append(tag("path", d=curve))
        box = (
            tag("title", name),
            tag("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=6),
            tag("text", name if len(name) <= _LETTERS else f"…{name[1 - _LETTERS :]}", x=x + 9, y=y + 18),
            tag("text", captions.get(name, ""), x=x + 9, y=y + 33, class_="small"),
        )
        shapes.append(tag("g", *box, class_="marked" if name == marked else "box"))
    size = {"width": deepest * _COLUMN + _BOX_WIDTH + 2, "height": rows * _ROW + _BOX_HEIGHT + 2}
    return tag("div", tag("svg", *shapes, role="img", aria_label="the stages", **size), class_="wide graph")
