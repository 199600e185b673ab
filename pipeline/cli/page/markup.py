"""Building HTML in which a plain string is always text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from pipeline.cli.messages import printable


class Markup(str):
    """A string that is already HTML."""

    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Children other than `Markup`, and all attributes, are escaped. `class_` is written `class`."""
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
