"""Each file format has a module or package here, which holds its source and its `Format`.

To add one:

1. Write a module here with a `FileSource` subclass, which declares the options, and a `Format` subclass (see
`reading/format.py`), which turns bytes into records. `msgpack.py` is the shortest example.
2. Name the source in `sources/__init__.py`.

Which `Format` to subclass depends on the files:

    one record after another      `RecordFormat`        implement `records` and `decode`
    a record on each line         `text.TextFormat`     implement `piece`
    many records at once          `Format`              implement `read`

Paths, globs, URLs, standard input, decompression, retries, shuffling, shards, positions, keys and
`max_errors` all come from `FileSource`. This is a whole format, whose records each follow their length:

    class SizedFormat(RecordFormat):
        def records(self, stream, start):
            while header := stream.read(4):
                body = stream.read(size := int.from_bytes(header))
                if len(header) < 4 or len(body) < size:
                    raise DataError(f"the record that ends at byte {stream.tell()} is cut short")
                yield body, stream.tell()

        def decode(self, record):
            return {"data": record}

    @register
    class SizedSource(FileSource, kind="sized"):
        suffixes = (".sized",)

        def format(self, files, context):
            return SizedFormat()

`lines`, `tables` and `sampling` hold what several formats share. A codec that a sink needs too belongs in
`pipeline.formats`.
"""
