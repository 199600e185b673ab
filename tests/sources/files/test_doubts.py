"""Files that can be read, but perhaps not as their maker meant, say so."""

import io
import tarfile

import pytest

from pipeline import DefinitionError, Pipeline, PipelineWarning, sinks, sources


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
        (sources.webdataset, archive("1.jpg", "2.jpg", "1.png"), '"1" do not seem.*--sort=name'),
        (sources.webdataset, archive("1.jpg", "2.cls"), '"2" do not seem.*--sort=name'),
    ],
    ids=["no header", "spaces", "encoding", "array", "repeated sample", "lone label"],
)
def test_a_doubt_is_told_once(save, read, source, content, advice):
    with pytest.warns(PipelineWarning, match=advice) as told:
        read(source(save("data", content)))
    assert len(told) == 1


def test_images_of_several_kinds_are_no_cause_for_doubt(save, read):
    assert len(read(sources.webdataset(save("a.tar", archive("1.jpg", "2.png"))))) == 2


def test_a_written_row_of_missing_cells_is_read_back(tmp_path, read):
    rows = [{"a": 1, "b": "x"}, {"a": None, "b": None}, {"a": 3, "b": "y"}]
    Pipeline(rows).write(sinks.csv(tmp_path / "a.csv")).run_sync()
    assert read(sources.csv(tmp_path / "a.csv")) == rows


def test_a_sink_does_not_write_under_another_formats_name():
    with pytest.raises(DefinitionError, match="named as a parquet file, but would hold csv"):
        sinks.csv("out.parquet")
