"""The weights of a `mix`: by name, by schedule and by length, and the statistics that show their effect."""

import itertools
import json

import numpy as np
import pytest

import pipeline
from pipeline import DataError, DefinitionError, Pipeline, sources
from pipeline.engine.stats.status import read_status
from pipeline.events import read_events
from pipeline.storage.paths import locate
from pipeline.testing import check_resume


def constant(name):
    return Pipeline([name] * 64, epochs=None, name=name)


def documents(name, lengths, **options):
    rows = [{"from": name, "row": row, "tokens": [7] * length} for row, length in enumerate(lengths)]
    return Pipeline(rows, name=name, **options)


def uneven():
    draw = np.random.default_rng(0)
    sizes = {"web": 20, "books": 400, "chat": 6}
    return [documents(name, draw.integers(1, 2 * size, 200), epochs=None) for name, size in sizes.items()]


def tokens_by_source(rows):
    totals = {}
    for row in rows:
        totals[row["from"]] = totals.get(row["from"], 0) + len(row["tokens"])
    return totals


WEB, CODE = constant("web"), constant("code")


def test_named_weights_draw_as_a_list_does(items):
    named, listed = (sources.mix([WEB, CODE], weights=each) for each in ({"code": 1, "web": 3}, [3, 1]))
    assert items(Pipeline(named).take(500)) == items(Pipeline(listed).take(500))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"web": 1, "cod": 1}}, 'name "cod", which is no pipeline; did you mean "code"'),
        ({"weights": {"web": 1}}, 'pipeline "code" has no weight'),
        ({"weights": {"web": 0, "code": 0}}, "at least one above 0"),
        ({"weights": {"web": 1, "code": float("inf")}}, "must be finite"),
        ({"schedule": {0: {"web": 1}, 5: {"cde": 1}}}, 'in the schedule at 5 name "cde"'),
        ({"schedule": {0: [1, 1], 5: [1]}}, "2 pipelines but 1 weights in the schedule at 5"),
        ({"schedule": {0: [1, 1], 5: {}}}, "in the schedule at 5 must be finite"),
        ({"schedule": {5: [1, 1]}}, "give the first weights once"),
        ({"schedule": {0: [1, 1]}, "weights": [1, 1]}, "give the first weights once"),
        ({"schedule": {0: [1, 1], -5: [1, 1]}}, "schedule must be a mapping"),
    ],
)
def test_bad_weights_are_refused_where_they_are_declared(options, message):
    with pytest.raises(DefinitionError, match=message):
        sources.mix([WEB, CODE], **options)


@pytest.mark.parametrize("lanes", [None, 4])
def test_a_schedule_takes_effect_at_its_draws(items, lanes):
    mixture = sources.mix([WEB, CODE], schedule={0: {"web": 1}, 10: {"code": 1}, 9001: {"web": 1, "code": 3}})
    found = items(Pipeline(mixture, lanes=lanes).take(19_000))
    assert found[:9001] == ["web"] * 10 + ["code"] * 8991
    assert found[9001:].count("web") == pytest.approx(2500, abs=150)


@pytest.mark.parametrize("by", [None, "tokens"])
@pytest.mark.parametrize("until", ["first", "all"])
def test_a_schedule_counts_over_epochs_and_resumes_exactly(by, until):
    parts = [documents("a", [1, 5, 0, 2]), documents("b", [3] * 9), documents("c", [2, 9, 4], shuffle=True)]
    schedule = {6: [0, 1, 0], 9: [5, 1, 1], 10: [1, 1, 4]}
    mixture = sources.mix(parts, weights=[1, 1, 1], schedule=schedule, by=by, until=until)
    found = check_resume(Pipeline(mixture, epochs=3), at=range(13))
    assert [row["from"] for row in found[6:9]] == ["b"] * 3


def test_weights_by_tokens_hold_to_within_a_few_items(items):
    found = items(Pipeline(sources.mix(uneven(), weights=[6, 2, 2], by="tokens")).take(20_000))
    totals = tokens_by_source(found)
    for name, share in {"web": 0.6, "books": 0.2, "chat": 0.2}.items():
        assert totals[name] == pytest.approx(share * sum(totals.values()), abs=1000)


def test_many_small_steps_of_a_schedule_favour_no_pipeline(items):
    schedule = {20 * step: [6 + step % 2 / 100, 2, 2] for step in range(500)}
    totals = tokens_by_source(
        items(Pipeline(sources.mix(uneven(), schedule=schedule, by="tokens")).take(9999))
    )
    assert totals["books"] / sum(totals.values()) == pytest.approx(0.2, abs=0.01)


def test_picks_by_length_do_not_depend_on_chunks_or_columns(items):
    tables = [{"tokens": np.full((300, size), size)} for size in (2, 3)]
    singly = [Pipeline(table).batch(1).unbatch() for table in tables]
    rows = [[[size] * size] * 300 for size in (2, 3)]
    found = [items(Pipeline(sources.mix(each, by="tokens"))) for each in (tables, singly, rows)]
    lengths = [[len(row["tokens"] if isinstance(row, dict) else row) for row in each] for each in found]
    assert lengths[0] == lengths[1] == lengths[2] and lengths[0].count(3) in (199, 200, 201)


def test_lanes_pick_different_pipelines_for_items_of_one_length(items):
    parts = [documents(name, [8] * 64, epochs=None) for name in "ab"]
    pipe = Pipeline(sources.mix(parts, weights=[7, 1], by="tokens"), lanes=16).select(["from"]).batch(16)
    assert max(list(batch["from"]).count("b") for batch in items(pipe.take(100))[2:]) < 9


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"token": [1]}, 'no such field; did you mean "token"'),
        ({"tokens": 3}, "has no length"),
        (3, "no dict"),
    ],
)
def test_an_item_without_a_length_fails_after_those_before_it(bad, message):
    found = []
    mixture = sources.mix([[{"tokens": [1]}, {"tokens": [2]}, bad]], by="tokens")
    with pytest.raises(DataError, match=message) as failure, Pipeline(mixture).open() as run:
        found.extend(run)
    assert (len(found), failure.value.key.row) == (2, 2)


def test_batches_have_no_length_to_count(items):
    with pytest.raises(DefinitionError, match="put batch after the mix"):
        items(Pipeline(sources.mix([WEB.batch(2)], by="tokens")))


@pytest.mark.parametrize("lanes", [None, 4])
def test_the_statistics_show_shares_in_tokens_and_add_up_over_resumes(lanes):
    pipe = Pipeline(sources.mix(uneven(), weights=[6, 2, 2]), lanes=lanes)
    seen, position = [], None
    for count in (700, 0, 300):
        with pipe.open(position=position) as run:
            seen += itertools.islice(run, count)
            position = run.position()
    totals = tokens_by_source(seen)
    for name, stats in run.stats().mixtures["mix"].items():
        count = sum(row["from"] == name for row in seen)
        assert (stats.items, stats.share, stats.epochs) == (count, count / 1000, count / 200)
        assert (stats.tokens, stats.token_share) == (totals[name], totals[name] / sum(totals.values()))
        assert stats.weight == (0.6 if name == "web" else 0.2)


@pytest.mark.parametrize("shuffle", [False, True])
def test_epochs_count_what_was_read_of_each_pipeline(items, shuffle):
    def generate():
        yield from range(200, 210)

    parts = [range(5), range(100, 150), Pipeline(generate, epochs=None)]
    pipe = Pipeline(sources.mix(parts, weights=[1, 1, 3]), epochs=4, shuffle=shuffle)
    counts = np.bincount(np.array(items(pipe)) // 100).tolist()
    stats = pipe.run_sync().mixtures["mix"]
    assert [each.epochs for each in stats.values()] == [4, counts[1] / 50, (counts[2] - 1) // 10]
    assert stats["0"].tokens is stats["0"].token_share is None


def test_a_declared_mixture_reaches_the_summary_the_status_and_the_log(tmp_path):
    for name, length in (("web", 3), ("code", 9)):
        (tmp_path / f"{name}.jsonl").write_text((json.dumps({"tokens": [1] * length}) + "\n") * 50)
    (tmp_path / "mix.yaml").write_text(
        """
        source:
          mix:
            - {name: web, source: {jsonl: web.jsonl}, epochs: null}
            - {name: code, source: {jsonl: code.jsonl}, epochs: null}
          by: tokens
          schedule:
            0: {web: 1}
            100: {web: 1, code: 1}
        stages: [{take: 300}]
        """
    )
    stats = pipeline.load(tmp_path / "mix.yaml", ["source.schedule.0.web=2"]).run_sync(
        run_dir=tmp_path / "run"
    )
    code = stats.mixtures["mix"]["code"]
    assert code.items == pytest.approx(50, abs=1)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["mixtures"]["mix"]["code"] == vars(code)
    assert read_status(locate(tmp_path / "run", "a run")).stats.mixtures == stats.mixtures
    logged = {event.tag: event.value for event in read_events(tmp_path / "run" / "events", kinds="scalar")}
    assert logged["mixture/mix/code/token_share"] == pytest.approx(code.token_share)


def test_a_part_of_an_epoch_of_unknown_length_is_not_given_as_0():
    def generate():
        yield from range(100)

    stats = Pipeline(sources.mix([generate, range(5)], weights=[1, 0])).take(10).run_sync()
    assert [each.epochs for each in stats.mixtures["mix"].values()] == [None, 0]
