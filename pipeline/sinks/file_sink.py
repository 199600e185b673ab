"""`FileSink`: the options and the checks that the built-in sinks share."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

from pipeline.definition.context import Context
from pipeline.definition.nodes import Sink, Writer
from pipeline.definition.options import Duration, OnePath, Role, Size
from pipeline.sinks.bucket_staging import BucketStaging
from pipeline.sinks.encoder import Encoder
from pipeline.sinks.file_writer import FileWriter, naming_disk_errors
from pipeline.sinks.output_location import OutputLocation, shown
from pipeline.sinks.staging import DiskStaging
from pipeline.sinks.standard_output import PrintedFile, StreamWriter
from pipeline.storage.local import LocalPath
from pipeline.storage.locks import Busy
from pipeline.storage.paths import Location

PART_BYTES = 128 << 20
_SHARDS = "shards need a folder, or a file each"
_NAMED_FORMAT = re.compile(r"\.(csv|jsonl|parquet|msgpack|tfrecord)(\.(gz|zst))?$")
_SUFFIXES = {"gzip": ".gz", "zstd": ".zst"}


class FileSink(Sink):
    """A sink that writes files exactly once. A subclass gives `encoder`.

    Args:
        path: A name with a suffix is one file, which appears when the run ends. A folder gets part files,
            each of which appears at the first checkpoint after it is full. Either may be the URL of an
            object store. "-" is standard output.
        overwrite: Replace existing output, once all of the new output is ready. Otherwise it is refused.
        part_rows: End each part after this many rows.
        part_bytes: End each part with the row that takes it to this size, before compression. By default
            128 MiB, unless `part_rows` is given.
        part_every: Also end the open part this often, such as "1m", and save a checkpoint to publish it.
            This is for a live source, and goes on while that is idle.
        storage_options: Options for the fsspec file system of a URL, such as `{"profile": "work"}`.
    """

    path: OnePath
    _: KW_ONLY
    overwrite: Annotated[bool, Role.TUNING] = False
    part_rows: Size | None = None
    part_bytes: Size | None = None
    part_every: Annotated[Duration | None, Role.TUNING] = None
    storage_options: Annotated[Mapping[str, Any] | None, Role.TUNING] = None

    def encoder(self, context: Context) -> Encoder:
        raise NotImplementedError

    def suffix(self) -> str:
        """How the names of part files end."""
        return f".{self.kind}"

    def validate(self) -> None:
        if not self.path:
            raise self.refuse('path is empty; give a file, a folder or "-"', "path")
        named = _NAMED_FORMAT.search(str(self.path).lower())
        if named and named[1] != self.kind and _NAMED_FORMAT.match(f".{self.kind}"):
            raise self.refuse(
                f"{self.path} is named as a {named[1]} file, but would hold {self.kind}", "path"
            )
        self.require_location("path", "the output")

    def open(self, state: Any, context: Context) -> Writer:
        encoder = self.encoder(context)
        if self.path != "-":
            return self._open(str(self.path), self.overwrite, encoder, state, context)
        self._refuse_parts()
        self._refuse_lanes(context)
        if encoder.direct:
            return StreamWriter(encoder, state)
        folder = context.run_dir or LocalPath(tempfile.mkdtemp(prefix="pipectl-"))
        path = folder / f"stdout{self.suffix()}"
        return PrintedFile(self._open(path.url, True, encoder, state, context), path, context.run_dir is None)

    def taken_output(self, shard: tuple[int, int]) -> str | None:
        if self.path == "-":
            return None
        with naming_disk_errors(shown(str(self.path))):
            location = OutputLocation(str(self.path), self.suffix(), shard, self.storage_options)
            is_taken = location.existing() or location.rivals() or location.staging.exists()
        return location.shown if is_taken else None

    def published(self) -> list[Location]:
        """The files that an unsharded run's output has now."""
        if self.path == "-":
            return []
        with naming_disk_errors(shown(str(self.path))):
            return OutputLocation(str(self.path), self.suffix(), (0, 1), self.storage_options).existing()

    def _refuse_lanes(self, context: Context) -> None:
        if context.lanes > 1 or context.local_lanes > 1:
            raise self.refuse('each lane writes its own parts, so give a folder, such as "out/"', "path")

    def _refuse_parts(self) -> None:
        for option in ("part_rows", "part_bytes", "part_every"):
            if getattr(self, option) is not None:
                raise self.refuse(f'{option} needs a folder, such as "out/", not "{self.path}"', option)

    def _open(self, path: str, overwrite: bool, encoder: Encoder, state: Any, context: Context) -> Writer:
        with naming_disk_errors(shown(path)):
            location = OutputLocation(path, self.suffix(), context.shard, self.storage_options)
            self._check_path(location)
            if location.single:
                self._refuse_lanes(context)
            staging = (BucketStaging if location.folder.remote else DiskStaging)(location, context)
            limit = self.part_bytes or (None if location.single or self.part_rows else PART_BYTES)
            every = None if self.part_every is None else float(self.part_every)
            writer = FileWriter(location, staging, encoder, context, self.part_rows, limit, every)
            try:
                staging.lock(insist=overwrite or state is not None)
                if state is None:
                    writer.start(self._replaces(location, overwrite, context))
                else:
                    writer.resume(state)
            except BaseException as error:
                staging.unlock()
                if isinstance(error, Busy):
                    message = ", ".join([f"another run or sink is writing to {location.shown}", *error.args])
                    advice = f" ({_SHARDS})" if location.single and context.shard[1] > 1 else ""
                    raise self.refuse(message + advice, "path") from None
                raise
        return writer

    def _check_path(self, location: OutputLocation) -> None:
        if location.single:
            self._refuse_parts()
            if location.existing() and not location.file(0).is_file():
                raise self.refuse(f'{location.shown} is not a regular file; standard output is "-"', "path")
        # Another host may make the folder between two looks, and in a bucket may empty it again.
        folder = location.folder
        if folder.is_file() if folder.remote else folder.exists() and not folder.is_dir():
            raise self.refuse(f"{folder} is not a folder; a file's name needs a suffix", "path")

    def _replaces(self, location: OutputLocation, overwrite: bool, context: Context) -> bool:
        """Return True if there is existing output to replace. Raises if there is and `overwrite` is false."""
        existing = location.existing()
        shared = location.single and context.shard[1] > 1
        if existing and not overwrite:
            found = "exists" if location.single else f"holds {existing[0].name}"
            raise self.refuse(
                f"{location.shown} already {found}; set "
                "overwrite=True to replace it, or give the run folder of the run that wrote it to resume"
                + (f" ({_SHARDS})" if shared else ""),
                "path",
            )
        if existing and self.part_every:
            raise self.refuse(
                f"{location.shown} already holds {existing[0].name}, and overwrite publishes nothing until "
                "the run ends; to publish by time, remove the old parts or give another folder",
                "part_every",
            )
        if existing and shared:
            context.warn(f"{location.shown} will be replaced by this shard's rows alone; {_SHARDS}")
        return bool(existing)


class RecordSink(FileSink):
    """A file sink whose files can be compressed as a whole.

    Args:
        compression: How to compress the files. By default, as a `path` that ends in `.gz` or `.zst` says.
    """

    _: KW_ONLY
    compression: Literal["gzip", "zstd"] | None = None

    def codec(self) -> str | None:
        return self.compression or self._named_codec()

    def suffix(self) -> str:
        return super().suffix() + _SUFFIXES.get(self.codec() or "", "")

    def validate(self) -> None:
        super().validate()
        if self._named_codec() not in (None, self.codec()):
            raise self.refuse(f'compression is "{self.compression}", unlike {self.path}', "compression")
        if str(self.path).lower().endswith((".bz2", ".xz", ".zip", ".lz4")):
            raise self.refuse(f"cannot compress as {self.path} asks; use .gz or .zst", "path")

    def _named_codec(self) -> str | None:
        name = str(self.path).lower()
        return next((codec for codec, end in _SUFFIXES.items() if name.endswith((end, f".{codec}"))), None)
