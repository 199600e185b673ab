"""The pipeline as it runs, with its sub-pipelines, as nodes for the event log and the report."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.engine.stats.meters import Meter
from pipeline.events.graphs import GraphNode


def graph_nodes(meters: Sequence[Meter]) -> list[GraphNode]:
    """`meters` are in the order of their planning, in which a sub-pipeline comes before its reader."""
    inputs = {meter.name: [meter.upstream.name] if meter.upstream else [] for meter in meters}
    read = {name for names in inputs.values() for name in names}
    for at, meter in enumerate(meters[:-1]):
        if meter.name not in read:
            later = meters[at + 1 :]
            reader = next((each for each in later if meter.name.startswith(f"{each.name}/")), later[0])
            inputs[reader.name].append(meter.name)
    return [GraphNode(meter.name, meter.node.kind, inputs[meter.name]) for meter in meters]
