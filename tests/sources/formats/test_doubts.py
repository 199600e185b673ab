"""Files that look doubtful, but are not."""

import io
import tarfile

from pipeline import sources


def archive(*names):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(b"1"))
    return file.getvalue()


def test_images_of_several_kinds_are_no_cause_for_doubt(save, read):
    assert len(read(sources.webdataset(save("a.tar", archive("1.jpg", "2.png"))))) == 2
