"""Infers from a file's name its format, whether it is data, its split and its number."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

# Archive suffixes. Unsupported ones are listed too, so that such a file gives an error and is not skipped.
_ARCHIVE = re.compile(
    r"\.(zip|tgz|tar(\.(gz|zst|bz2|xz))?|zlib|zz|deflate|lz4|lzma|lzo|snappy|br|7z|rar)$", re.IGNORECASE
)
# Hidden files, and what operating systems, Hadoop, Spark, Hive and Delta Lake leave beside data.
_BOOKKEEPING = re.compile(
    r"\.|~\$|(__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|_SUCCESS|_(common_)?metadata|_temporary|_logs"
    r"|lost\+found|@eaDir"
    r"|_delta_log|_change_data|_spark_metadata|_symlink_format_manifest|_impala_insert_staging)$"
    r"|_(started|committed)_(vacuum)?\d|_(task_)?tmp\.|_scratch\d"
)
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|h[oe]ld[-_]?out)"
    r"(?=(?:data|set)*(?![a-z=]))"
)
_STEMS = ("train", "test", "val", "dev", "hold", "held")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SHARD = re.compile(r"(?<!\d)\d+-of-(\d+)(?=[^/]*$)")
_SHARD_NUMBERS = re.compile(r"[0-9a-f]{8,}|\d+|(?<![a-z])of(?![a-z])|[-_ ]")


def suffix_of(name: str) -> str:
    """A file's suffix in lower case, not counting that of its compression."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSION_SUFFIXES else suffix


def unpacked_name(name: str) -> str:
    """`name` without the suffix of an archive: `a.csv` for `a.csv.tar.gz`."""
    return _ARCHIVE.sub("", name)


def has_suffix(name: str, suffixes: Sequence[str]) -> bool:
    # Sharded files are often named train.tfrecord-00000-of-00016.
    suffix = suffix_of(name)
    return suffix in suffixes or re.sub(r"-\d+-of-\d+$", "", suffix) in suffixes


def is_bookkeeping(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that an operating system or a job leaves beside data."""
    return _BOOKKEEPING.match(name) is not None or name.endswith(("_$folder$", ":Zone.Identifier"))


def two_splits(paths: Sequence[str]) -> tuple[str, str] | None:
    """Find two of `paths` from different splits of a data set, such as `train-0.csv` and `test-0.csv`.

    Because `train` may also be the name of a class, the two names must differ only in the split, unless every
    path names a split. Returns `None` if there is no such pair.
    """
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - it is cut back to a folder
    # Most folders name no split, which a search through many paths at once shows quickly.
    texts = ("\n".join([path[shared:] for path in paths[at : at + 256]]) for at in range(0, len(paths), 256))
    if len({word for text in map(str.lower, texts) for word in _STEMS if word in text}) < 2:
        return None
    alike: dict[tuple[str, str], tuple[str, str]] = {}
    by_split: dict[str, str] = {}
    all_named = True
    for path in paths:
        steps = _CAMEL_HUMP.sub("_", path[shared:]).lower()
        named = False
        for match in _SPLIT.finditer(steps):
            before, split = steps[: match.start()], match[0][:3]
            # A folder such as split=train becomes a field, by which the rows can be told apart.
            if before.endswith("="):
                continue
            after = _SHARD_NUMBERS.sub("", re.split(r"[/.]", steps[match.end() :], maxsplit=1)[0])
            other_split, other = alike.setdefault((before, after), (split, path))
            if other_split != split:
                return other, path
            if not named:
                by_split.setdefault(split, path)
            named = True
        all_named &= named
    first, *others = by_split.values() or [""]
    return (first, others[0]) if all_named and others else None


def two_shardings(paths: Iterable[str]) -> tuple[str, str] | None:
    """Two of `paths` such as `a-0-of-2` and `a-0-of-3`, left by saving one data set twice to one folder."""
    first: dict[str, tuple[int, str]] = {}
    for path in paths:
        if "-of-" in path and (shard := _SHARD.search(path)):
            count, other = first.setdefault(path[: shard.start()], (int(shard[1]), path))
            if count != int(shard[1]):
                return other, path
    return None


def by_number(path: str) -> list[Any]:
    """Return a sort key under which `2.png` comes before `10.png`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def out_of_numeric_order(paths: Iterable[str]) -> tuple[str, str] | None:
    """Two of `paths` that differ only in their numbers, of which the larger comes first."""
    last: dict[tuple[Any, ...], tuple[list[Any], str]] = {}
    for path in paths:
        key = by_number(path)
        earlier_key, earlier = last.get(text := tuple(key[::2]), (key, path))
        if earlier_key > key and earlier < path:
            return earlier, path
        last[text] = key, path
    return None


def namesakes_apart(these: Sequence[str], those: Sequence[str]) -> tuple[str, str] | None:
    """Find two matching names, such as `b.jpg` and `b_mask.png`, at different indexes of the two lists."""
    for marks in ("/", "/_-"):
        mine, theirs = _own_parts(these, marks), _own_parts(those, marks)
        if mine == theirs:
            break
        places = {part: i for i, part in enumerate(theirs)}
        if len(places) == len(those) and len(set(mine)) == len(these):
            for i, part in enumerate(mine):
                if places.get(part, i) != i:
                    return these[i], those[places[part]]
    return None


def _own_parts(paths: Sequence[str], marks: str) -> list[str]:
    """The distinctive part of each path: without its suffix, and the start and end that all of them share."""
    stems = [os.path.splitext(path)[0] for path in paths]
    start = max(map(os.path.commonprefix(stems).rfind, marks)) + 1  # noqa: RUF071 - it is cut back to a mark
    ending = os.path.commonprefix([stem[start:][::-1] for stem in stems])  # noqa: RUF071 - as above
    cut = max(map(ending.rfind, "_-.")) + 1
    return [stem[start : len(stem) - cut] for stem in stems]
