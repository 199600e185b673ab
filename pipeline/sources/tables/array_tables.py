"""Reading files of named NumPy arrays as one table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import exact
from pipeline.data.columns import Columns
from pipeline.data.schema import Schema
from pipeline.sources.reading.weighed import Weighed
from pipeline.sources.tables.fields import NeedsOption

Form = dict[str, np.dtype[Any]]
"""The dtype of each field of a file's rows, with the field's shape."""


class JoinedArrays(NamedTuple):
    """`form` holds the fields of all the files, and `lacking` are those that some file does not have."""

    form: Form
    lacking: frozenset[str]

    @classmethod
    def of(cls, forms: Mapping[str, Form]) -> JoinedArrays:
        """`forms` are by the name of a file. Raises `NeedsOption` if a field has unrelated dtypes."""
        joined: Form = {}
        first: dict[str, str] = {}
        for file, form in forms.items():
            for name, dtype in form.items():
                before, earlier = joined.get(name, dtype), first.setdefault(name, file)
                base = (
                    dtype.base if dtype.base == before.base else exact.joined_dtype([before.base, dtype.base])
                )
                if base is None:
                    raise NeedsOption(
                        f'"{name}" is {forms[earlier][name].base} in {earlier} but {dtype.base} in {file}, '
                        "and no type holds both; leave it out with columns, or read the files apart",
                        "columns",
                    )
                joined[name] = np.dtype((base, before.shape))
        return cls(joined, frozenset(name for form in forms.values() for name in joined.keys() - form.keys()))

    def schema(self) -> Schema:
        return Schema(nullable={name: self.form[name] for name in self.form if name in self.lacking} or None)

    def columns(self, stored: Columns) -> Columns:
        """The items of the table, from some rows of one file."""
        fields = {}
        for name, dtype in self.form.items():
            array = stored.tree.get(name)
            if array is None:
                array = np.full(len(stored), None)
            elif isinstance(array, np.ndarray) and array.dtype != dtype.base:
                array = exact.converted(array, dtype.base)
            fields[name] = array
        return Weighed(fields, stored)
