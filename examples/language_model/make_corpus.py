"""Write three sources of text as JSON Lines: OUT/SOURCE/part-N.jsonl, and OUT/held_out/SOURCE.jsonl.

By default, the texts are the code and the docstrings of Python's library, and the licences of the installed
packages. One part of the code is spoilt on purpose, so that training has a loss spike.
"""

import argparse
import ast
import importlib.metadata
import json
import random
import sys
import sysconfig
import zlib
from pathlib import Path

DOCUMENT_BYTES = 400
PART_BYTES = 100_000
HELD_OUT_BYTES = 20_000
MOST_BYTES = 20_000_000
SPOILT_BYTES = 20_000


def library_code():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield path.name, path.read_text("utf-8")


def library_docs():
    for name, code in library_code():
        nodes = ast.walk(ast.parse(code))
        documented = (node for node in nodes if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
        yield name, "\n\n".join(filter(None, map(ast.get_docstring, documented)))


def installed_licences():
    for package in sorted(importlib.metadata.distributions(), key=lambda package: package.name):
        for file in package.files or ():
            if ".dist-info" in file.parts[0] and file.name.upper().startswith(("LICEN", "COPYING")):
                yield f"{package.name}/{file.name}", file.locate().read_text("utf-8", "replace")


def texts_in(folder):
    for path in sorted(folder.rglob("*")):
        if path.is_file() and b"\0" not in (data := path.read_bytes()):
            yield str(path.relative_to(folder)), data.decode(errors="replace")


def documents(texts):
    """Cut texts at line ends into documents of about `DOCUMENT_BYTES`, without repeats, in random order."""
    origins, total = {}, 0
    for origin, text in texts:
        lines, size = [], 0
        for line in text.splitlines(keepends=True):
            lines.append(line)
            size += len(line)
            if size >= DOCUMENT_BYTES:
                origins.setdefault("".join(lines), origin)
                lines, size = [], 0
        origins.setdefault("".join(lines), origin)
        if (total := total + len(text)) > MOST_BYTES:
            break
    found = [{"origin": origin, "text": text} for text, origin in origins.items() if text.strip()]
    random.Random(0).shuffle(found)
    return found


def take(rows, size):
    """The next rows of an iterator, until they hold `size` bytes of text."""
    taken = []
    while size > 0 and (row := next(rows, None)):
        taken.append(row)
        size -= len(row["text"].encode())
    return taken


def spoilt(row):
    """The row as a crawler stores it if it takes a compressed reply for text."""
    return {**row, "text": zlib.compress(row["text"].encode()).decode("latin-1")}


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main():
    defaults = {"code": library_code, "docs": library_docs, "licences": installed_licences}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    for name in defaults:
        parser.add_argument(f"--{name}", type=Path, metavar="DIR", help=f"use these text files as {name}")
    parser.add_argument("--clean", action="store_true", help="spoil nothing")
    arguments = parser.parse_args()
    if arguments.out.exists():
        sys.exit(f"{arguments.out} exists; remove it, or name another folder")

    sources = {}
    for name, default in defaults.items():
        folder = getattr(arguments, name)
        sources[name] = documents(texts_in(folder) if folder else default())
        if sum(len(row["text"]) for row in sources[name]) < 2 * HELD_OUT_BYTES:
            sys.exit(f"{folder or name} has under {2 * HELD_OUT_BYTES:,} bytes of text; give --{name} more")

    for name, found in sources.items():
        rows = iter(found)
        write(arguments.out / "held_out" / f"{name}.jsonl", take(rows, HELD_OUT_BYTES))
        parts = list(iter(lambda rows=rows: take(rows, PART_BYTES), []))
        if name == "code" and not arguments.clean:
            parts.insert(1, take(map(spoilt, found), SPOILT_BYTES))
        for number, part in enumerate(parts):
            write(arguments.out / name / f"part-{number:03d}.jsonl", part)
        print(f"{name}: {sum(map(len, parts)):,} documents in {len(parts)} files")


if __name__ == "__main__":
    main()
