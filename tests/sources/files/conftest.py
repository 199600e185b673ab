import pytest

from pipeline import DataError, Pipeline


@pytest.fixture
def read():
    """All the items of a source, or with `batch`, its batches."""

    def read(source, batch=None, **options):
        pipe = Pipeline(source, **options)
        with (pipe.batch(batch) if batch else pipe).open() as run:
            return list(run)

    return read


@pytest.fixture
def read_until_error():
    """The items that a source gives before it fails, and its error."""

    def read(source, **options):
        items = []
        with pytest.raises(DataError) as caught, Pipeline(source, **options).open() as run:
            items.extend(run)
        return items, caught.value

    return read


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
