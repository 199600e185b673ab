from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from pipeline import Pipeline
from pipeline.prometheus import RunCollector


def test_each_scrape_gives_the_runs_as_they_are():
    name = 'odd "one"\n'
    run, unstarted = (
        Pipeline(range(10), name="feed").filter(lambda n: n % 2, name=name).open(),
        Pipeline([]).open(),
    )
    registry = CollectorRegistry(auto_describe=True)
    registry.register(RunCollector(run, unstarted))

    def scrape():
        families = text_string_to_metric_families(generate_latest(registry).decode())
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    assert scrape() == {}
    with run:
        assert scrape()["pipectl_status", "feed", "running"] == 1
        list(run)
    samples = scrape()
    assert samples["pipectl_read_total", "feed"] == 10
    assert samples["pipectl_stage_items_out_total", "feed", name] == 5
    assert samples["pipectl_status", "feed", "finished"] == 1
