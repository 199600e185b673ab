"""A run's statistics in Prometheus's format. It needs the extra `prometheus`."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.engine.run import Run
from pipeline.engine.stats.meters import RunStats
from pipeline.errors import PipelineError

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError('pipeline.prometheus needs pipectl-jax with the extra "prometheus"') from error

__all__ = ["RunCollector"]

_RUN_COUNTERS = {
    "read": "Records read from the source.",
    "written": "Rows written to the sinks.",
    "items": "Items that came out of the last stage.",
    "steps": "Training steps taken.",
}
_STAGE_COUNTERS = {
    "items_in": "Items that the stage took.",
    "items_out": "Items that the stage put out.",
    "rejected": "Records that the stage set aside.",
    "busy_seconds": "Time at work, summed over the workers.",
    "input_wait_seconds": "Time spent waiting for the stages before.",
    "output_wait_seconds": "Time spent waiting for the stages after.",
}
_STAGE_GAUGES = {
    "workers": "Calls that may run at a time.",
    "queued": "Items in the queue that the stage fills.",
    "queued_bytes": "Bytes in the queue that the stage fills.",
}


class RunCollector(Collector):
    """Gives runs' statistics to a `prometheus_client` registry, reading `stats()` at each scrape.

    Args:
        *runs: The runs to show. Each one's `pipeline` label is its pipeline's name, or else its place among
            them, from 0. A run that has not started is left out.

    Example:
        from prometheus_client import CollectorRegistry, generate_latest
        from pipeline.prometheus import RunCollector

        registry = CollectorRegistry()
        with Pipeline(range(10), name="numbers").open() as run:
            registry.register(RunCollector(run))
            print(generate_latest(registry).decode())
    """

    def __init__(self, *runs: Run) -> None:
        self._runs = runs

    def collect(self) -> Iterator[Metric]:
        """The metric families of this moment. The registry calls it."""
        runs: dict[str, RunStats] = {}
        for number, run in enumerate(self._runs):
            try:
                stats = run.stats()
            except PipelineError:
                continue
            name = stats.name or str(number)
            runs[f"{name}_{number}" if name in runs else name] = stats
        yield from _counts(runs)
        yield from _findings(runs)


def _counts(runs: dict[str, RunStats]) -> Iterator[Metric]:
    for field, text in _RUN_COUNTERS.items():
        total = CounterMetricFamily(f"pipectl_{field}", text, labels=["pipeline"])
        for name, stats in runs.items():
            total.add_metric([name], getattr(stats, field))
        yield total
    for field, text in (_STAGE_COUNTERS | _STAGE_GAUGES).items():
        kind = CounterMetricFamily if field in _STAGE_COUNTERS else GaugeMetricFamily
        family = kind(f"pipectl_stage_{field}", text, labels=["pipeline", "stage"])
        for name, stats in runs.items():
            for stage, figures in stats.stages.items():
                family.add_metric([name, stage], getattr(figures, field))
        yield family


def _findings(runs: dict[str, RunStats]) -> Iterator[Metric]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pipectl_{name}", text, labels=["pipeline", *labels])

    status = gauge("status", "1 for the run's status.", "status")
    metric = gauge("metric", "The last value of each logged tag.", "tag")
    limit = gauge("bottleneck_busy_ratio", "How busy the limiting part is.", "stage", "cause")
    waited = gauge("device_wait_ratio", "The share of time for which the device waited for data.")
    for name, stats in runs.items():
        status.add_metric([name, stats.status], 1)
        for tag, value in stats.metrics.items():
            metric.add_metric([name, tag], value)
        if (verdict := stats.verdict) is not None:
            limit.add_metric([name, verdict.stage or "", verdict.cause], verdict.busy)
            if verdict.device_wait is not None:
                waited.add_metric([name], verdict.device_wait)
    yield from (status, metric, limit, waited)
