import gzip
import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pipeline import DefinitionError, sources


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@settings(max_examples=60)
@given(
    arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(max_side=4)),
    st.sampled_from([np.ascontiguousarray, np.asfortranarray]),
    st.sampled_from(["npy", "gzip", np.savez, np.savez_compressed]),
    st.booleans(),
)
def test_arrays_round_trip(tmp_path, save, read, array, order, writer, shuffle):
    if callable(writer):
        writer(path := tmp_path / "a.npz", data=order(array))
    else:
        path = save("a.npy", (gzip.compress if writer == "gzip" else bytes)(npy(order(array))))
    [batch] = read(sources.numpy(path, shuffle_bytes=100), batch=9, shuffle=shuffle)
    expected, data = array.astype(array.dtype.newbyteorder("=")), batch["data"]
    assert (data.dtype, data.shape, data.flags.writeable) == (expected.dtype, array.shape, True)
    arrange = sorted if shuffle else list
    assert arrange(row.tobytes() for row in data) == arrange(row.tobytes() for row in expected)


@pytest.mark.parametrize("shuffle", [False, True])
def test_archives_and_structured_arrays_give_named_fields(tmp_path, read, shuffle):
    np.savez(tmp_path / "a.npz", x=[1.5], name=["one"], other=[1, 2, 3])
    np.save(tmp_path / "b.npy", np.array([(1.5, "one", 0)], [("x", ">f8"), ("name", "U3"), ("other", "i1")]))
    for name in ("a.npz", "b.npy"):
        source = sources.numpy(tmp_path / name, columns=["x", "name"])
        assert repr(read(source, shuffle=shuffle)) == "[{'x': 1.5, 'name': 'one'}]"


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.array([{}], object)), "never unpickled"),
        (npy(np.arange(9))[:-1], "cut short"),
        (npy(np.arange(9)).replace(b"(9,), }" + b" " * 12, b"(9999999999999,), }"), "cut short"),
        (npy(np.arange(9)).replace(b"'shape'", b"'shape("), "header is damaged"),
        (npy(np.int64(3)), "data is ()"),
        (b"\x80\x04K\x01.", "not an .npy or .npz file"),
        (b"PK\x03\x04 and no more", "cannot be read as NumPy data"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_and_can_be_set_aside(save, read, read_until_error, content, message, shuffle):
    paths = [save("a.npy", content), save("b.npy", npy([7]))]
    error = read_until_error(sources.numpy(paths), shuffle=shuffle)[1]
    assert message in error.message
    assert error.key.file == str(paths[0])
    assert read(sources.numpy(paths, max_errors=1), shuffle=shuffle) == [{"data": 7}]


def test_arrays_of_different_lengths_are_named(tmp_path, read_until_error):
    np.savez(tmp_path / "a.npz", train=np.zeros((6, 2)), test=np.zeros((3, 2)))
    message = read_until_error(sources.numpy(tmp_path))[1].message
    assert "train is (6, 2), test is (3, 2); pick some with columns=" in message


@pytest.mark.parametrize("shuffle", [False, True])
def test_npz_files_are_one_table(tmp_path, read, shuffle):
    np.savez(tmp_path / "a.npz", n=np.int8([0]), id=np.uint64([2**63 + 1]))
    np.savez(tmp_path / "b.npz", extra=np.ones((1, 2), "f4"), id=np.int64([-1]), n=np.int32([1]))
    batches = sorted(read(sources.numpy(tmp_path), batch=1, shuffle=shuffle), key=lambda batch: batch["n"][0])
    assert [(batch["n"].dtype, batch["extra"].dtype) for batch in batches] == [("i4", "f4")] * 2
    np.testing.assert_equal([batch["extra"].tolist() for batch in batches], [[[np.nan] * 2], [[1, 1]]])
    assert set(read(sources.numpy(tmp_path), batch=2, shuffle=shuffle)[0]["id"].tolist()) == {2**63 + 1, -1}
    assert read(sources.numpy(tmp_path, columns=["extra"]))[0] == {"extra": None}
    np.savez(tmp_path / "c.npz", n=["text"])
    with pytest.raises(DefinitionError, match=r'"n" is int8 in .*a\.npz but object in .*c\.npz'):
        read(sources.numpy(tmp_path))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_appended_array_is_not_lost_in_silence(save, read_until_error, pack, shuffle):
    path = save("a.npy", pack(npy(np.arange(3)) * 2))
    assert "another array follows" in read_until_error(sources.numpy(path), shuffle=shuffle)[1].message


def test_features_beside_labels_are_not_one_list_of_rows(tmp_path, read):
    np.save(tmp_path / "x.npy", np.zeros((4, 3)))
    np.save(tmp_path / "y.npy", np.arange(4))
    with pytest.raises(DefinitionError, match=r"x\.npy has 2 axes but .*y\.npy has 1.*zip"):
        read(sources.numpy(tmp_path))


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("names", [["größe", "温度"], [f"column_{n}" for n in range(800)]])
def test_structured_arrays_keep_their_names(save, read, names):
    array = np.ones(1, [(name, "f4") for name in names])
    assert read(sources.numpy(save("a.npy", npy(array)))) == [dict.fromkeys(names, 1)]


def test_arrays_zipped_on_a_mac(tmp_path, read):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("x.npy", npy(np.arange(2)))
        archive.mkdir("__MACOSX")
        archive.writestr("__MACOSX/._x.npy", b"attributes")
    assert read(sources.numpy(path)) == [{"x": 0}, {"x": 1}]
