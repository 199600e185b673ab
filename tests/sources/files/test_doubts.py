"""Files that can be read, but perhaps not as their maker meant, say so."""

import io
import tarfile

import pytest

from pipeline import PipelineWarning, sources


def archive(*names):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(b"1"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("source", "content", "advice"),
    [
        (sources.csv, "ham\tSee you\nspam\tFree entry\nham\tOk\n", "'ham' is also a cell.*header="),
        (sources.csv, "a b\n1.0e+00 2.5\n3.0 4.0\n", 'delimiter=" "'),
        (sources.csv, "größe,n\nweiß,1\n".encode("cp1252"), "encoding="),
        (sources.jsonl, '[{"a": 1}, {"a": 2}]', "read as one item"),
    ],
    ids=["no header", "spaces", "encoding", "array"],
)
def test_a_doubt_is_told_once(save, read, source, content, advice):
    with pytest.warns(PipelineWarning, match=advice) as told:
        read(source(save("data", content)))
    assert len(told) == 1


def test_images_of_several_kinds_are_no_cause_for_doubt(save, read):
    assert len(read(sources.webdataset(save("a.tar", archive("1.jpg", "2.png"))))) == 2
