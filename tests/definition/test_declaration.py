import dataclasses
import inspect
import typing

import pytest

import pipeline
import runners
from pipeline import DefinitionError, Pipeline, register
from pipeline.extend import Stage

PIPE = Pipeline(range(3))


def test_a_pipeline_is_immutable():
    assert len(PIPE.batch(2).stages) == len(PIPE.stages) + 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        PIPE.seed = 1


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: PIPE.batch(0), "size must be a whole number of at least 1, not 0"),
        (lambda: PIPE.batch(True), "not True"),
        (lambda: PIPE.batch(2, last="dorp"), 'did you mean "drop"'),
        (lambda: PIPE.batch(2, timeout="soon"), "must be a duration"),
        (lambda: PIPE.map(int, worker=2), 'no option "worker"; did you mean "workers"'),
        (lambda: PIPE.map(3), "fn must be a function"),
        (lambda: PIPE.map(lambda x, y: x), "missing a required argument: 'y'"),
        (lambda: PIPE.map(lambda x: x, args={"y": 1}), 'args has "y"'),
        (lambda: PIPE.map(int, name="a").map(int, name="a"), 'the name "a" is taken'),
        (lambda: Pipeline([], shard=(2, 2)), "index below count"),
        (lambda: Pipeline([], epoch=2), 'did you mean "epochs"'),
        (lambda: PIPE.checkpoint(every=0), "every"),
    ],
)
def test_a_bad_declaration_is_refused_at_its_line(declare, message):
    with pytest.raises(DefinitionError, match=message) as raised:
        declare()
    assert raised.value.where.endswith(f"test_declaration.py:{declare.__code__.co_firstlineno}")


def test_default_names_are_unique():
    pipe = PIPE.map(int).map(int).batch(1).batch(1).filter(len, name="int_2")
    assert list(pipe.run_sync().stages) == ["source", "int", "int_3", "batch", "batch_2", "int_2"]


def test_none_is_an_ordinary_item(items):
    assert items(Pipeline([None, 1]).map(lambda x: None).filter(lambda x: x is None).prefetch(1)) == [
        None,
        None,
    ]


def test_methods_show_their_options():
    assert {"fn", "workers", "max_errors"} <= set(inspect.signature(Pipeline.map).parameters)


def test_a_kind_is_registered_once_and_never_named_like_an_option():
    with pytest.raises(DefinitionError, match=r'"batch" is already registered, at .*batching\.py:\d+'):

        @register
        class Again(Stage, kind="batch"):
            pass

    with pytest.raises(DefinitionError, match='"workers" would be both a stage and an option'):

        @register
        class Workers(Stage, kind="workers"):
            pass


@pytest.mark.parametrize(
    "module", [pipeline, runners, pipeline.sources, pipeline.sinks, pipeline.stages, pipeline.extend]
)
def test_every_export_exists_and_is_documented(module):
    for name in module.__all__:
        export = getattr(module, name)
        assert inspect.getdoc(export) or typing.get_origin(export), name
