import pytest

from pipeline import sources

FILES = {
    "csv": ("n,text\n1,a\n2,{}\n", 3),
    "jsonl": ('{{"text": "a"}}\n{{"text": "{}"}}\n', 2),
    "json": ('[\n{{"text": "a"}},\n{{\n"text": "{}"}}]', 4),
    "text": ("a\n{}\n", 2),
}
WORDS = {
    "cp1252": "Größe 5 €",
    "cp1251": "Привет",
    "cp932": "表ソ",
    "utf-16": "é",
    "utf-16-be": "é",
    "utf-32": "é",
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", WORDS)
def test_another_encoding_is_refused_until_it_is_named(save, read, read_until_error, kind, encoding):
    (template, line), source = FILES[kind], getattr(sources, kind)
    path = save("data", template.format(WORDS[encoding]).encode(encoding))
    error = str(read_until_error(source(path))[1])
    assert f"line {1 if encoding.startswith('utf') else line}" in error
    assert "encoding=" in error
    assert [item["text"] for item in read(source(path, encoding=encoding))] == ["a", WORDS[encoding]]


def test_a_header_in_another_encoding_is_refused(save, read_until_error):
    path = save("a.csv", "Sales report\n\ngröße,n\n1,2\n".encode("cp1252"))
    assert "line 3" in read_until_error(sources.csv(path))[1].message


def test_bytes_that_the_named_encoding_lacks_are_a_bad_record(save, read, read_until_error):
    path = save("a.txt", b"\xe9\n\x81\nz\n")
    items, error = read_until_error(sources.text(path, encoding="cp1252"))
    assert (items, error.key.line) == ([{"text": "é"}], 2)
    assert "not valid cp1252" in error.message
    assert len(read(sources.text(path, encoding="cp1252", max_errors=1))) == 2


def test_a_byte_order_mark_is_no_text(save, read):
    path = save("a.txt", "\ufeffé\n".encode("utf-16-le"))
    assert read(sources.text(path, encoding="utf-16-le")) == [{"text": "é"}]
