"""The tables in which `top` and the report show how a run was steered, and each source's share."""

from __future__ import annotations

from pipeline.engine.stats.meters import RunStats

Row = tuple[str, ...]
_REASONS = {"skip_batches": "skipped, by skip_batches", "non_finite": "undone: the state turned non-finite"}


def changes_and_skips(stats: RunStats) -> list[Row]:
    """When each accepted change or skip was, and what it was, in the order of the steps."""
    unit = "step" if stats.steps else "item"
    found = [(each["step"], f"after {unit} {each['step']:,}", each["change"]) for each in stats.changes]
    for each in stats.skipped:
        first, last = each["first"], each["last"]
        when = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        found.append((first - 1, when, _REASONS[each["reason"]]))
    return [row[1:] for row in sorted(found, key=lambda row: row[0])]


def source_shares(stats: RunStats) -> list[Row]:
    """A header, and a row for each pipeline of each mix. Without a mix, there are no rows at all."""
    rows: list[Row] = []
    for mix, sources in stats.mixtures.items():
        for name, source in sources.items():
            label = name if len(stats.mixtures) == 1 else f"{mix}/{name}"
            items = f"{source.items:,}", f"{source.share:.1%}"
            tokens = (
                ("", "") if source.tokens is None else (f"{source.tokens:,}", f"{source.token_share:.1%}")
            )
            epochs = "" if source.epochs is None else f"{source.epochs:.2f}"
            rows.append((label, f"{source.weight:.1%}", epochs, *items, *tokens))
    header = "source", "weight", "epochs", "items", "of all", "tokens", "of all"
    width = len(header) if any(row[-1] for row in rows) else -2
    return [row[:width] for row in [header, *rows]] if rows else []
