import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline

START = "source: {python: fn:numbers}\n"
STAGES = f"{START}stages:\n"
LAUGHS = "x-0: &a0 [1, 1]\n" + "".join(f"x-{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "a pipeline is a mapping"),
        ("epochs: 2", 1, 'needs "source"'),
        (f"{START}epoch: 2", 2, 'no option "epoch"; did you mean "epochs"?'),
        (f"{START}sinks: []", 2, 'did you mean "sink"?'),
        (f"{START}batch: 2", 2, "list it under stages"),
        (f"{START}epochs:", 2, "epochs has no value"),
        (f"{START}shuffle: yes", 2, "shuffle must be true or false, not 'yes'"),
        (f"{START}seed: 1\nepochs: 2\nseed: 3", 4, 'the key "seed" is repeated; it is also at p.yaml:2'),
        (f"{START}shard: [2, 2]", 2, "index below count"),
        (f"{START}checkpoint:\n  keep: 2\n  every: soon", 4, "must be a duration"),
        (f"{START}checkpoint: 5m", 2, "must be a mapping (every, keep, best, keep_every)"),
        (f"{START}sink: out.jsonl", 2, "{jsonl: out.jsonl}"),
        (f"{START}name: ${{UNSET}}", 2, "the environment variable UNSET is not set"),
        (f"{START}name: ${{a b}}", 2, "a variable is written"),
        (f"{START}---\n{START}", 3, "a second document"),
        ("source: train.csv", 1, "name the format, as in {csv: train.csv}"),
        ("source:\n  cvs: a.csv", 2, 'did you mean "csv"?'),
        ("source: {csv: ${DATA}/a.csv}", 1, "put quotes around"),
        ("source:\n  csv: *.csv", 2, "starts with *"),
        ('source:\n  csv: "C:\\data\\x.csv"', 2, "use single quotes"),
        ("source:\n  csv: a.csv\n  delimiter: ,", 3, "put quotes"),
        ("source:\n\tcsv: a.csv", 2, "spaces, not tabs"),
        ("source:\n\xa0\xa0csv: a.csv", 2, "non-breaking space"),
        ("name:\xa0a\n\n# note\nsource:\n  csv: a.csv", 1, "non-breaking space"),
        (f"{START}name:\xa0a\nseed: 1", 2, "non-breaking space"),
        (f"{STAGES}  - batch:\xa02", 3, "non-breaking space"),
        (f"{STAGES}  - map: fn:add\n    args:\n      by: false\xa0", 5, "non-breaking space"),
        (f"{STAGES}  - map: fn:add\n    args:\n      by: \xa00.1", 5, "non-breaking space"),
        (f"{STAGES}  - map: fn:add\n    args:\n      by: 1\xa0# note", 5, "non-breaking space"),
        (f"```yaml\n{START}```", 1, "which is Markdown"),
        ("source:\n  csv: \u201ca.csv\u201d", 2, "typographic quotes"),
        (b"source:\n  csv: caf\xe9.csv", 2, "not UTF-8"),
        (b"\xef\xbb\xbfsource: a\r\n\r\n# caf\xe9", 3, "not UTF-8"),
        ("source: a".encode("utf-16"), 1, "not UTF-8"),
        ("source: a".encode("utf-16-le"), 1, "as UTF-8"),
        ("source:\n  csv: a\0", 2, "U+0000"),
        ("source: !!python/object/apply:os.getcwd []", 1, "is not supported"),
        ("source: &a [*a]", 1, "an alias of itself"),
        ("- " * 3000, 1, "nested too deeply"),
        (LAUGHS, 17, "more than 1,000,000 values"),
        (f"{STAGES}  - bacth: 2", 3, 'there is no stage "bacth"; did you mean "batch"?'),
        (f"{STAGES}  - batch:2", 3, 'put a space after "batch:"'),
        (f"{STAGES}  - batch", 3, 'batch needs "size"'),
        (f"{STAGES}  - batch: {{size: 2}}", 3, "options go beside the key"),
        (f"{STAGES}  - batch: 2\n    size: 2", 4, "size is already given"),
        (f"{STAGES}  - batch: 2\n    lsat: drop", 4, 'did you mean "last"?'),
        (f"{STAGES}  - batch: 2\n    where: x", 4, 'no option "where"'),
        (f"{STAGES}  - last: dorp\n    batch: 2", 3, 'did you mean "drop"?'),
        (f"{STAGES}  - batch: 2\n      last: drop", 4, "line up the keys"),
        (f"{STAGES}  - batch: 2\n  - last: drop", 4, '"last" is an option'),
        (f"{STAGES}  - batch: 2\n    take: 1", 4, 'start each stage with "- "'),
        (f"{STAGES}  batch: 2", 2, "stages must be a list"),
        (f"{STAGES}  - unbatch: 2", 3, "takes no argument"),
        (f"{STAGES}  - write: out/", 3, 'the top-level key "sink"'),
        (f"{STAGES}  -\n", 3, "expected a stage"),
        (f"{STAGES}  - map: fn.add", 3, 'such as "fn:add"'),
        (f"{STAGES}  - map: fnn:add", 3, 'did you mean "fn"?'),
        (f"{STAGES}  - map: fn:ad", 3, 'fn has no "ad"; did you mean "add"?'),
        (f"{STAGES}  - map: math:pi", 3, "must be a function"),
        (f"{STAGES}  - map: fn:add\n    workers: 2\n    args: {{bye: 1}}", 5, 'did you mean "by"?'),
        (f"{STAGES}  - train: fn:add\n    evaluate:\n      fn: fn:add", 4, 'evaluate needs "source"'),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_fault_is_named_at_its_line(project, text, line, words):
    message = project.refusal(text)
    assert message.startswith(f"p.yaml:{line}: ") and words in message


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("epochs", "write KEY=VALUE"),
        ("epochs=", "override epochs: pipeline: epochs has no value"),
        ("epoch=2", 'override epoch: pipeline has no option "epoch"'),
        ("stages.bach.size=2", 'there is no stage "bach"; did you mean "batch"?'),
        ("stages.batch.size=0", "override stages.batch.size: batch: size must be"),
        ("stages.batch.size.x=0", "is no mapping"),
        ("shard=[1", "override shard: this is not valid YAML"),
    ],
)
def test_a_faulty_override_is_named(project, override, words):
    assert words in project.refusal(f"{STAGES}  - batch: 2", override)


def test_a_missing_file_suggests_its_neighbour(project):
    project.write("p.yaml", START)
    with pytest.raises(pipeline.DefinitionError, match=r'does not exist; did you mean "p\.yaml"'):
        pipeline.load(project.folder / "p.yml")


PIECES = [
    *"{}[],:-#&*!|>'\"%?\t\n ",
    "\n  ",
    "<<",
    "${",
    "null",
    "stages",
    "concat",
    "sink",
    "1e999",
    "&a",
    "*a",
]
WHOLE = f"{STAGES}  - {{map: fn:add, args: {{by: 1}}}}\n  - batch: 2\n"
WHOLE += "sink: {jsonl: o/}\ncheckpoint: {keep: 1}\n"


@settings(max_examples=250)
@given(
    st.lists(st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 6), st.sampled_from(PIECES)), max_size=3)
)
def test_any_slip_of_the_hand_loads_or_is_refused_with_a_line(project, edits):
    text = WHOLE
    for at, cut, piece in edits:
        text = text[:at] + piece + text[at + cut :]
    try:
        project.load(text.encode())
    except pipeline.DefinitionError as error:
        assert "p.yaml:" in error.where
