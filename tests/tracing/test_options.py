import pytest

from pipeline.errors import DefinitionError
from pipeline.tracing.options import TraceOptions


def test_the_default_mode():
    assert TraceOptions().mode == "norm"
    assert TraceOptions(statistics="min").measured == ("min",)
    assert TraceOptions(check_numerics=True).mode is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "nrom"}, 'did you mean "norm"'),
        ({"mode": ["norm"]}, "unknown trace mode"),
        ({"evry": 1}, 'did you mean "every"'),
        ({"every": 0}, '"every" must be'),
        ({"every": True}, '"every" must be'),
        ({"level": 8}, "0 to 7"),
        ({"op_range": [5, 2]}, "first, last"),
        ({"include": [1]}, "list of strings"),
        ({"statistics": ["varience"]}, 'did you mean "variance"'),
        ({"mode": "norm", "statistics": ["min"]}, 'needs mode "summary"'),
        ({"scalars": "no"}, "true or false"),
        ({"threshold": float("nan")}, "above 0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DefinitionError, match=message):
        TraceOptions.from_mapping(options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {"statistics": "min", "every": 5}),
        ("1", {"statistics": "min", "every": 5}),
        ("off", None),
        ("max-abs", {"mode": "max-abs", "every": 5}),
        ("mode=history,every=10, threshold=0.5", {"mode": "history", "every": 10, "threshold": 0.5}),
        ("statistics=max, mean scalars=off", {"statistics": ["max", "mean"], "every": 5, "scalars": False}),
        (
            "norm check_numerics op_range=2:9",
            {"mode": "norm", "every": 5, "check_numerics": True, "op_range": (2, 9)},
        ),
    ],
)
def test_the_variable_overrides_what_is_declared(monkeypatch, text, expected):
    monkeypatch.setenv("PIPECTL_TRACE", text)
    found = TraceOptions.from_environment(TraceOptions(statistics="min", every=5))
    assert found == (expected and TraceOptions(**expected))


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("PIPECTL_TRACE", "every=often")
    with pytest.raises(DefinitionError, match=r"PIPECTL_TRACE: .*'often'"):
        TraceOptions.from_environment()
