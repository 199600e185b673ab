"""pipectl: an async data-pipeline runtime for JAX."""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
    from pipeline import sinks, sources, stages
    from pipeline.builder import Pipeline
    from pipeline.config import load
    from pipeline.data.keys import Key
    from pipeline.device.loading import load_state
    from pipeline.device.steering.callbacks import StepEvent
    from pipeline.engine.run import Run
    from pipeline.engine.stats.meters import RunStats, StageStats, Verdict
    from pipeline.engine.stats.mixtures import SourceStats
    from pipeline.errors import (
        CheckpointError,
        DataError,
        DefinitionError,
        HostError,
        Overloaded,
        PipelineError,
        PipelineWarning,
        StageError,
    )
    from pipeline.registry import register
    from pipeline.serving.server import Server, ServerStats, serve

__all__ = [
    "CheckpointError",
    "DataError",
    "DefinitionError",
    "HostError",
    "Key",
    "Overloaded",
    "Pipeline",
    "PipelineError",
    "PipelineWarning",
    "Run",
    "RunStats",
    "Server",
    "ServerStats",
    "SourceStats",
    "StageError",
    "StageStats",
    "StepEvent",
    "Verdict",
    "load",
    "load_state",
    "register",
    "serve",
    "sinks",
    "sources",
    "stages",
]

export_lazily(
    __name__,
    {
        "CheckpointError": "errors",
        "DataError": "errors",
        "DefinitionError": "errors",
        "HostError": "errors",
        "Key": "data.keys",
        "Overloaded": "errors",
        "Pipeline": "builder",
        "PipelineError": "errors",
        "PipelineWarning": "errors",
        "Run": "engine.run",
        "RunStats": "engine.stats.meters",
        "Server": "serving.server",
        "ServerStats": "serving.server",
        "SourceStats": "engine.stats.mixtures",
        "StageError": "errors",
        "StageStats": "engine.stats.meters",
        "StepEvent": "device.steering.callbacks",
        "Verdict": "engine.stats.meters",
        "load": "config",
        "load_state": "device.loading",
        "register": "registry",
        "serve": "serving.server",
        "sinks": "sinks:*",
        "sources": "sources:*",
        "stages": "stages:*",
    },
)
