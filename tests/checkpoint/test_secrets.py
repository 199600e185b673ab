import argparse
import itertools

import pytest

from pipeline import CheckpointError, Pipeline, StageError, sources

SECRET = "made-up-credential"
GIVEN = {
    "token": lambda secret: {"token": secret},
    "key": lambda secret: {"apiKey": secret},
    "header": lambda secret: {"headers": {"Authorization": f"Bearer {secret}"}},
    "object": lambda secret: {"config": argparse.Namespace(db_password=secret)},
    "password in a URL": lambda secret: {"url": f"postgres://me:{secret}@host/db"},
    "connection string": lambda secret: {"dsn": f"host=db user=me password={secret} port=1"},
    "storage account": lambda secret: {"store": f"Endpoint=https://host;AccountKey={secret};Name=a"},
    "service's token": lambda secret: {"slack_token": secret},
    "signed URL": lambda secret: {"url": f"https://host/a?lang=de&X-Amz-Signature={secret}"},
}


def holding(folder, secret):
    return [
        file.name for file in folder.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()
    ]


def talkative(n, **args):
    if n in (1, 3):
        raise ValueError(f"denied with {args}")
    return n


@pytest.mark.parametrize("args", GIVEN.values(), ids=GIVEN)
def test_a_secret_in_args_is_not_stored_and_may_be_replaced(args, tmp_path, items):
    pipe = Pipeline(range(6)).map(talkative, args=args(SECRET), max_errors=1)
    with pytest.raises(StageError, match=SECRET), pipe.open(run_dir=tmp_path, timeline=True) as run:
        list(itertools.islice(run, 2))
        (tmp_path / "position").write_bytes(run.position())
        list(run)
    assert holding(tmp_path, "denied with")
    assert not holding(tmp_path, SECRET)
    pipe = Pipeline(range(6)).map(talkative, args=args("its-replacement"), max_errors=2)
    assert items(pipe, run_dir=tmp_path) == [4, 5]


@pytest.mark.parametrize(
    ("secret", "args"),
    [
        ("73914620", {"password": 73914620}),
        (SECRET, {"api_keys": [SECRET]}),
        (SECRET, {"secrets": {"billing": SECRET}}),
        ("aMadeUpKeyOfAWebhookInAPath", {"hook": "https://host/T0/aMadeUpKeyOfAWebhookInAPath"}),
    ],
)
def test_secrets_of_other_shapes_are_not_stored(secret, args, tmp_path):
    assert Pipeline(range(6)).map(talkative, args=args, max_errors=2).run_sync(run_dir=tmp_path).rejected == 2
    assert holding(tmp_path, "denied with")
    assert not holding(tmp_path, secret)


def test_longer_texts_in_args_are_stored_as_digests_whatever_their_names(tmp_path, items):
    def build(url):
        return Pipeline(range(4, 9)).map(talkative, args={"phrase": "open sesame", "url": url})

    with build("https://host/a?lang=de").open(run_dir=tmp_path) as run:
        next(run)
    assert not holding(tmp_path, "open sesame")
    with pytest.raises(CheckpointError, match=r"args\.url has changed to 'https://host/a\?lang=fr'"):
        items(build("https://host/a?lang=fr"), run_dir=tmp_path)
    assert items(build("https://host/a?lang=fr"), run_dir=tmp_path, accept_changes=True) == [5, 6, 7, 8]
    assert not holding(tmp_path, "lang=fr")


def test_storage_options_and_the_environment_are_hidden_in_errors_and_in_a_cache(tmp_path, monkeypatch):
    def fail(row):
        import os

        raise ValueError(f"{SECRET} and {os.environ['SERVICE_TOKEN']} were denied")

    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    (tmp_path / "a.txt").write_text("a\n")
    source = sources.text(tmp_path / "a.txt", storage_options={"key": SECRET})
    pipe = Pipeline(sources.concat([source])).map(fail, max_errors=1).cache(tmp_path / "cache")
    assert pipe.run_sync(run_dir=tmp_path / "run").rejected == 1
    assert "rejected.jsonl" in holding(tmp_path, "<secret> and <secret> were denied")
    assert not holding(tmp_path, SECRET) + holding(tmp_path, "from-the-environment")
