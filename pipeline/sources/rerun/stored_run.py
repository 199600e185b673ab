"""What a run's newest checkpoint says of its sources, and of the stages that their records went through."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.checkpoint.facts import as_fact, describe_options
from pipeline.checkpoint.identity import Identity
from pipeline.checkpoint.resharding import host_records
from pipeline.checkpoint.store import RunFolder
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader, Source
from pipeline.errors import CheckpointError
from pipeline.sources.rerun.lists import Rejection, read_rejections

_GROUPING = ("batch", "bucket", "pack")
# These options change what a row holds and not its number, so they may be set to read a bad record.
_OF_VALUES = ("types", "missing", "decimal", "columns", "stack")


class StoredNode(NamedTuple):
    name: str
    kind: str


class StoredRun:
    """The run in `folder`. Raises `CheckpointError` if that does not say which records it set aside."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        newest = folder.newest(lambda _: None)
        self._records = host_records(newest.record) if newest else []
        self.record: Mapping[str, Any] = self._records[0] if newest else {"identity": {}}
        self._facts: Mapping[str, Any] = self.record["identity"]
        self._rejections = read_rejections(folder, self._records)
        if newest is None and not self._rejections:
            raise CheckpointError(f"{folder.path} has no checkpoint, so its run has set nothing aside yet")
        if newest is not None and not isinstance(self._facts["stages"], list):
            raise CheckpointError(f"the run in {folder.path} did not store the names of its stages")

    def rejections(self) -> list[Rejection]:
        """Those of the main pipeline, without those of an evaluation's data."""
        stages = {node.name for node in self._pipelines.get("", ())[1:]}
        return [each for each in self._rejections if each.source.partition("/")[0] not in stages]

    @functools.cached_property
    def _pipelines(self) -> dict[str, list[StoredNode]]:
        """The nodes of the pipeline and of each sub-pipeline, by how the names of its facts start."""
        return {
            name.removesuffix("stages"): [StoredNode(*node[:-1].rsplit(" (", 1)) for node in nodes]
            for name, nodes in self._facts.items()
            if name.rpartition(".")[2] == "stages" and isinstance(nodes, list)
        }

    def _prefix(self, source: str) -> str | None:
        return next((start for start, nodes in self._pipelines.items() if nodes[0].name == source), None)

    def nodes_from(self, source: str) -> list[StoredNode]:
        """The source, and all that its records went through, in order."""
        prefix = self._prefix(source) or ""
        around = sorted(filter(prefix.startswith, self._pipelines), key=len, reverse=True)
        return [node for start in around for node in self._pipelines[start]]

    def stage_names(self) -> list[str]:
        return [node.name for nodes in self._pipelines.values() for node in nodes]

    def doubt_about(self, rejection: Rejection) -> str | None:
        """Why the line does not say which source record was set aside, if it does not."""
        if not rejection.source:
            return "its error named no record"
        in_batches = were_batches = False
        children = 0
        for node in self.nodes_from(rejection.source):
            if node.kind == "zip":
                return "the source is a zip, whose items are made of several records"
            if node.name == rejection.stage:
                break
            children += node.kind == "flat_map" and not in_batches
            in_batches = node.kind in _GROUPING or (in_batches and node.kind != "unbatch")
            were_batches |= in_batches
        if were_batches and len(rejection.child) > children:
            return "it was made from a whole batch, and names only that batch's first record"
        if in_batches and rejection.part is None:
            return "the release that ran it listed only the first record of a batch"
        return None

    def declaration(self, source: str) -> Mapping[str, Any] | None:
        stored = (record.get("sources", {}).get(source) for record in self._records)
        return next(filter(None, stored), None)

    def differences(self, name: str, source: Source, reader: Reader | None, context: Context) -> list[str]:
        """How the options of `source`, and the data of its `reader`, differ from the run's source `name`."""
        if (prefix := self._prefix(name)) is None:
            return [f'the run has no source "{name}"']
        if (kind := self._pipelines[prefix][0].kind) != source.kind:
            return [f"it was {kind} and is now {source.kind}"]
        # Before a cache in a combination, a node's facts start with its whole name.
        is_whole = any(fact.startswith(f"{prefix}{name}.") for fact in self._facts)
        owner = prefix + (name if is_whole else name.rpartition("/")[2])
        free = tuple(f"{owner}.{option}" for option in _OF_VALUES)
        facts = dict(describe_options(source, owner, may_grow=False))
        facts |= {f"{owner}.{fact}": value for fact, value in (reader.identity() if reader else {}).items()}
        facts = {fact: as_fact(value) for fact, value in facts.items() if fact not in free}
        stored = {
            fact: value
            for fact, value in self._facts.items()
            if fact == "#version" or (fact.startswith(f"{owner}.") and fact not in free)
        }
        found = Identity(facts, context.redact, owner, len, accept_changes=False).differences(stored)
        # Rows that were listed before the data was replaced, between two epochs, are not rows of this data.
        accepted = [each["change"] for each in self.record.get("changes", ())] if reader else []
        return [each.text for each in found] + [text for text in accepted if text.startswith(f"{owner}.")]
