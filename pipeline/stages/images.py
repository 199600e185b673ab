"""`decode_image`: decodes and resizes images."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.definition.item_stage import ItemStage
from pipeline.definition.options import Count, Role, Size
from pipeline.errors import DataError, did_you_mean
from pipeline.registry import register

MAX_PIXELS = 1 << 28


@register
class DecodeImage(ItemStage, kind="decode_image"):
    """Decode an image into an upright sRGB array of uint8, of shape (height, width, 3).

    It reads the formats that Pillow reads, except EPS, and needs the extra `images`.

    Args:
        field: The field that holds the image, as bytes, a local path, a Pillow image or Hugging Face's
            `{"bytes": ..., "path": ...}`. Without it, the item itself is the image.
        size: The size to resize to: one side, or (height, width). Without it the image keeps its size.
        fit: "stretch" changes the proportions. "crop" keeps them, and cuts equally from both ends.
        antialias: Resizing is bilinear, and by default each axis that shrinks is antialiased, as in Pillow.
            `False` skips that while neither axis shrinks by two or more, like OpenCV's `INTER_LINEAR`.
        background: The colour behind transparent parts: a grey level or (red, green, blue), from 0 to 255.
        into: The name that the array takes in place of `field`.
        max_pixels: An image with more pixels than this is refused before it is decoded.

    Example:
        Pipeline(sources.files("photos/*.jpg")).decode_image("data", size=224, into="image").batch(32)
    """

    field: str | None = None
    _: KW_ONLY
    size: Size | tuple[Size, Size] | None = None
    fit: Literal["stretch", "crop"] = "stretch"
    antialias: bool | None = None
    background: Count | tuple[Count, Count, Count] = 255
    into: str | None = None
    max_pixels: Annotated[Size, Role.TUNING] = MAX_PIXELS
    workers: Annotated[Size | Literal["auto"], Role.TUNING] = "auto"
    on_read: tuple[Callable[[str], None], ...] = dataclasses.field(default=(), metadata={"option": False})
    """Callbacks that get the path of each file that is read. A later disk cache sets them."""

    def validate(self) -> None:
        if not all(map(importlib.util.find_spec, ("PIL", "cykooz_resizer", "simplejpeg"))):
            raise self.refuse('it needs the extra "images": pip install pillow simplejpeg cykooz-resizer')
        for option, given in (("fit", self.fit != "stretch"), ("antialias", self.antialias)):
            if given and self.size is None:
                raise self.refuse(f"{option} says how to resize, so it needs size", option)
        if np.max(self.background) > 255:
            raise self.refuse(f"background must be from 0 to 255, not {self.background}", "background")
        super().validate()

    def function(self) -> Callable[..., Any]:
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        color = self.background
        background = (color, color, color) if isinstance(color, int) else color
        antialias = self.antialias is not False
        return _Decoder(
            self.field, self.into, size, self.fit, antialias, background, self.max_pixels, self.on_read
        ).decode_image


@dataclasses.dataclass(frozen=True)
class _Decoder:
    field: str | None
    into: str | None
    size: tuple[int, int] | None
    fit: Literal["stretch", "crop"]
    antialias: bool
    background: tuple[int, int, int]
    max_pixels: int
    on_read: tuple[Callable[[str], None], ...]

    def decode_image(self, item: Any) -> Any:
        field = self.field
        if field is None:
            if isinstance(item, Mapping):
                raise DataError(f"the item has the fields {list(item)}; say which one holds the image")
            pixels = self._pixels(item, "the item")
            return pixels if self.into is None else {self.into: pixels}
        if not isinstance(item, Mapping):
            raise DataError(f'the item is {type(item).__name__}, so it has no field "{field}"')
        if field not in item:
            raise DataError(f'there is no field "{field}"; {did_you_mean(field, map(str, item))}')
        result = {**item, self.into or field: self._pixels(item[field], f'field "{field}"')}
        if self.into not in (None, "", field):
            del result[field]
        return result

    def _pixels(self, value: Any, place: str) -> Any:
        from pipeline.formats.images import decoding, resizing

        def decoded() -> Any:
            if hasattr(value, "getbands"):
                return decoding.convert(value, self.max_pixels, self.background)
            least_side = self.size and max(self.size)
            return decoding.decode(
                _content(value, self.on_read), self.max_pixels, self.background, least_side
            )

        try:
            return resizing.resize(decoded(), self.size, self.fit, self.antialias) if self.size else decoded()
        except DataError as error:
            named = f" ({value!s:.200})" if isinstance(value, str | os.PathLike) else ""
            raise DataError(f"{place}{named} cannot be decoded: {error.message}") from None


def _content(value: Any, on_read: Iterable[Callable[[str], None]]) -> bytes:
    if type(value) is bytes:
        return value
    if isinstance(value, Mapping) and "bytes" in value:
        # Hugging Face data sets store an image as {"bytes": ..., "path": ...}.
        return _content(value["bytes"] or value.get("path"), on_read)
    if isinstance(value, str | os.PathLike):
        for tell in on_read:
            tell(os.fspath(value))
        try:
            return Path(value).read_bytes()
        except (OSError, ValueError) as error:
            raise DataError(f"the file cannot be read: {getattr(error, 'strerror', error)}") from None
    array = isinstance(value, np.ndarray)
    if isinstance(value, bytes | bytearray | memoryview) or (
        array and value.ndim == 1 and value.dtype == np.uint8
    ):
        return bytes(value)
    if array and value.dtype.kind == "O":
        raise DataError("it is a batch; put decode_image before batch")
    raise DataError(
        f"it is {'None' if value is None else type(value).__name__}, not an image's bytes or path"
    )
