"""Finding a source's files and opening their bytes, on a local disk, through fsspec or over HTTP."""
