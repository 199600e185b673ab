"""The `images` source gives each image file a label, by the class folder that it is in."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, NoReturn, Self

import numpy as np

from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from pipeline.definition.options import OnePath
from pipeline.errors import did_you_mean
from pipeline.registry import register
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.listing import BadLocation
from pipeline.sources.filesystem.names import by_number, has_suffix, two_splits
from pipeline.sources.filesystem.requests import Retries
from pipeline.sources.filesystem.subfolders import Folder, find_folders
from pipeline.sources.formats.whole_files import Files

_SHOWN = 6
_SAY_SO = "If these are the classes, name them in the option classes"


@register
class Images(Files, kind="images"):
    """Read image files from a folder for each class, giving `{"path": ..., "data": bytes, "label": int}`.

    Labels number the folders from 0 in the order of their names, as in torchvision's `ImageFolder`, or with
    `sort="number"` in that of their numbers. Images in deeper folders belong to the class that they are in.
    Other files and hidden folders are passed over. A layout that leaves a label in doubt is refused.

    Args:
        path: The folder that holds the class folders, local or remote, or a list of such folders. A glob
            such as `train/*/*.png` picks some files, and its first `*` stands for the class folders.
        classes: The names of the classes, in the order of their labels. A class may then have no images.
        classes_from: A folder whose class folders are the `classes`. Give a validation set the training
            set's folder, so that their labels agree.

    Example:
        train = sources.images("photos/train")
        held_out = sources.images("photos/val", classes_from="photos/train")
        Pipeline(train, shuffle=True).decode_image("data", size=224, into="image").batch(32)
    """

    # A format that `decode_image` needs a plugin for is here too, so that its files are not lost in silence.
    suffixes = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga", ".qoi", ".heic", ".heif", ".jxl"),
    )

    _: KW_ONLY
    classes: Sequence[str] | None = None
    classes_from: OnePath | None = None

    def validate(self) -> None:
        if self.classes is not None and self.classes_from is not None:
            raise self.refuse("give classes or classes_from, not both", "classes_from")
        for name, count in collections.Counter(self.classes or ()).items():
            if count > 1:
                raise self.refuse(f'classes has "{name}" {count} times', "classes")
        super().validate()

    def class_names(self) -> list[str]:
        """The name of each label. Unless `classes` is given, this lists a folder."""
        retries = Retries(self.retries)
        if self.classes is not None:
            return list(self.classes)
        if self.classes_from is not None:
            return self._names(self._folders(retries, [os.fspath(self.classes_from)], "classes_from"))
        return self._names(self._folders(retries, self.locations(), "path"))

    def open(self, context: Context) -> Reader:
        files = self.find(context)
        if files[0].pipe:
            return self.reader(context, files, {})
        settled, images, labels = context.shared("labels", lambda: self._labelled(files, context))
        return settled.reader(context, images, {"label": labels})

    def _labelled(self, files: Sequence[DataFile], context: Context) -> tuple[Self, Sequence[DataFile], Any]:
        """This source with its classes named, the images among `files`, and their labels."""
        files = [file for file in files if has_suffix(file.name, self.suffixes)]
        if not files:
            raise self.refuse("none of these files has the suffix of an image", "path")
        retries = Retries(self.retries, lambda: context.coordinator.cancelled)
        roots = self._folders(retries, self.locations(), "path")
        places = self._places(files, roots)
        if self.earlier_findings is not None:
            names = self.earlier_findings
        elif self.classes is None and self.classes_from is None:
            names = self._names(roots)
            self._check_layout(names, set(places))
            if not any("train" in root.name.lower() for root in roots):
                for root in roots:
                    self._check_against_training(root, names)
        else:
            names = self.class_names()
        if self.classes is None and self.sort is None:
            _warn_of_numbers(names, context)
        numbers = {name: label for label, name in enumerate(names)}
        if unknown := min({name for name, _ in places} - numbers.keys(), default=None):
            raise self.refuse(
                f'the folder "{unknown}" holds images, but is not a class; {did_you_mean(unknown, names)}',
                "classes" if self.classes_from is None else "classes_from",
            )
        context.note("classes", f"{len(names)}: {_listed(names)}", quiet=True)
        labels = np.array([numbers[name] for name, _ in places], np.int64)
        return dataclasses.replace(self, classes=names, classes_from=None), files, labels

    def findings(self) -> list[str]:
        return list(self.classes or ())

    def _grouped(self, files: Sequence[DataFile]) -> list[list[DataFile]]:
        return [[file] for file in files if has_suffix(file.name, self.suffixes)]

    def describe(self, files: Sequence[DataFile], context: Context) -> dict[str, Any]:
        # Files may be added between two epochs, but other classes would change what the labels mean.
        return {**super().describe(files, context), "classes": list(self.classes or ())}

    def _advice_on_splits(self, all_as_one: str) -> str:
        # That glob would make the splits the classes.
        return (
            "give the folder that holds the class folders of one split, a list of such folders, or a glob "
            "whose first * stands for the class folders"
        )

    def _folders(self, retries: Retries, locations: Sequence[str], option: str) -> list[Folder]:
        options = self.storage_options or {}
        try:
            return [folder for location in locations for folder in find_folders(location, options, retries)]
        except BadLocation as error:
            raise self.refuse(str(error), option) from None

    def _names(self, roots: Sequence[Folder]) -> list[str]:
        names = sorted({name for root in roots for name in root.subfolders.values()})
        return sorted(names, key=by_number) if self.sort == "number" else names

    def _places(self, files: Sequence[DataFile], roots: Sequence[Folder]) -> list[tuple[str, str]]:
        """For each file, the name of its class folder, and that of the next folder down or else ""."""
        classes = {path: name for root in roots for path, name in root.subfolders.items()}
        known: dict[str, tuple[str, str]] = {}
        places = []
        for file in files:
            folder = file.path.rpartition("/")[0]
            if folder not in known:
                above, below = folder, ""
                while above and above not in classes:
                    above, _, below = above.rpartition("/")
                if not above:
                    self._refuse_unlabelled(file, roots)
                known[folder] = classes[above], below
            places.append(known[folder])
        return places

    def _refuse_unlabelled(self, file: DataFile, roots: Sequence[Folder]) -> NoReturn:
        if len(roots) == 1 and roots[0].subfolders:
            advice = f'move it into one, or leave it out with the path "{roots[0].shown.rstrip("/")}/*/**"'
        else:
            advice = "give the folder that holds a folder for each class, or read it with the source files"
        raise self.refuse(f'"{file.name}" is not in a class folder, so it has no label; {advice}', "path")

    def _check_layout(self, names: Sequence[str], places: set[tuple[str, str]]) -> None:
        """Refuse folders that may not be the classes."""
        inside: dict[str, set[str]] = {}
        for name, below in places:
            inside.setdefault(name, set()).update([below] if below else [])
        if empty := [name for name in names if name not in inside]:
            raise self.refuse(
                f"there are no images in {_listed(empty)}, and whether such a folder is a class decides the "
                "other labels; remove it, or give classes or classes_from",
                "path",
            )
        nested = [name for name in names if len(inside[name]) > 1]
        if len(names) == 1:
            doubt = f'the only class folder is "{names[0]}", so every label would be 0'
        elif two_splits(names) or any(name.lower() in ("train", "training") for name in nested):
            doubt = f"the folders {_listed(names)} look like the splits of a data set"
        elif alike := [(a, b) for a, b in itertools.pairwise(nested) if len(inside[a] & inside[b]) > 1]:
            first, second = alike[0]
            shared = _listed(sorted(inside[first] & inside[second]))
            doubt = f'"{first}" and "{second}" both hold the folders {shared}, which may be the classes'
        else:
            return
        raise self.refuse(
            f"{doubt}; give the folder that holds the class folders, or a list of such folders. {_SAY_SO}",
            "path",
        )

    def _check_against_training(self, root: Folder, names: Sequence[str]) -> None:
        """Refuse a folder such as `val` if the `train` beside it gives its classes other labels."""
        if not two_splits(["train", root.name]):
            return

        def is_training(name: str) -> bool:
            return "train" in name.lower() and two_splits([name, root.name]) is not None

        # The user may not be allowed to look above the folder.
        with contextlib.suppress(BadLocation):
            for other in root.siblings(is_training):
                theirs = self._names([other])
                if set(theirs) & set(names) and theirs[: len(names)] != names:
                    raise self.refuse(
                        f'"{root.shown}" and "{other.name}" beside it have different class folders, so their '
                        f"labels would disagree: only one has {_listed(sorted({*names} ^ {*theirs}))}. Give "
                        "classes_from the training folder, or give both the same classes",
                        "path",
                    )


def _warn_of_numbers(names: Sequence[str], context: Context) -> None:
    if all(map(str.isdecimal, names)) and sorted(names, key=int) != names:
        label, name = next((i, name) for i, name in enumerate(names) if int(name) > int(names[i + 1]))
        context.warn(
            f'the class folders are sorted as text, so "{name}" has the label {label}; give sort="number" to '
            'sort them as numbers, or sort="name" to keep this'
        )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(f'"{name}"' for name in names[:_SHOWN]) + more
