"""Image files as upright RGB arrays.

OpenCV decodes ordinary JPEG, where it is much the faster, and resizes. Pillow decodes the rest. Both are
always needed, so the pixels never depend on what happens to be installed.
"""

from __future__ import annotations

import importlib
import io
import struct
from typing import Any, Literal, TypeAlias

import cv2
import numpy as np
from PIL import Image, ImageOps

from pipeline.errors import DataError, describe_exception

Pixels: TypeAlias = np.ndarray[Any, Any]

_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_FRAME = struct.Struct(">BHHB")
_REDUCED = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
_PLUGINS = {b"\xff\xd8\xff": "Jpeg", b"\x89PNG": "Png", b"RIFF": "WebP", b"GIF8": "Gif", b"BM": "Bmp"}


def decode(data: bytes, max_pixels: int, least_side: int | None = None) -> Pixels:
    """A (height, width, 3) array of uint8. A large JPEG is scaled down, but no side below `least_side`.

    Raises `DataError`, for an image over `max_pixels` before its pixels are allocated.
    """
    frame = _jpeg_frame(data)
    if frame is not None:
        bits, height, width, channels = frame
        _check_size(height, width, max_pixels)
        if bits == 8 and channels in (1, 3):
            room = min(height, width) // least_side if least_side else 1
            flags = cv2.IMREAD_COLOR_RGB | next(
                (flag for scale, flag in _REDUCED.items() if scale <= room), 0
            )
            try:
                pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
            except cv2.error:
                pixels = None
            if pixels is not None:
                return pixels
    return _decode_with_pillow(data, max_pixels)


def resize(pixels: Pixels, size: tuple[int, int], fit: Literal["stretch", "crop"], antialias: bool) -> Pixels:
    """`pixels` at (height, width) `size`. "crop" keeps the proportions, and cuts equally from both ends."""
    height, width = pixels.shape[:2]
    if fit == "crop":
        scale = min(height / size[0], width / size[1])
        kept_height, kept_width = (max(1, round(side * scale)) for side in size)
        top, left = (height - kept_height) // 2, (width - kept_width) // 2
        pixels = pixels[top : top + kept_height, left : left + kept_width]
        height, width = kept_height, kept_width
    # Bilinear sampling skips whole pixels once it shrinks by more than two.
    shrink = min(height / size[0], width / size[1])
    area = shrink >= 2 or (antialias and shrink >= 1)
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA if area else cv2.INTER_LINEAR)


def _check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise DataError(f"it is {width:,} by {height:,} pixels, which is over max_pixels={max_pixels:,}")


def _jpeg_frame(data: bytes) -> tuple[int, int, int, int] | None:
    """The bits, height, width and channels of a JPEG whose headers are regular and whose end is there."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at = 2
    while at + 10 <= len(data) and data[at] == 0xFF and 0xC0 <= (marker := data[at + 1]) < 0xFF:
        if marker in _FRAMES:
            # Without its end mark, the decoder would fill the missing rows with grey and say nothing.
            return _FRAME.unpack_from(data, at + 4) if data.rfind(b"\xff\xd9", at) > 0 else None
        if 0xD0 <= marker <= 0xDA:
            break
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None


def _decode_with_pillow(data: bytes, max_pixels: int) -> Pixels:
    name = next((name for magic, name in _PLUGINS.items() if data.startswith(magic)), None)
    if name is None:
        found = f"it starts with {data[:16]!r}" if data else "it is empty"
        raise DataError(f"it is not a JPEG, PNG, WebP, GIF or BMP image: {found}")
    # Image.open would apply Pillow's own limit, which is one setting for the whole process.
    reader = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    try:
        with reader(io.BytesIO(data)) as image:
            _check_size(image.height, image.width, max_pixels)
            return _upright_rgb(image)
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"it is a damaged {name.upper()} file ({describe_exception(error)})") from None


def convert(image: Image.Image, max_pixels: int) -> Pixels:
    """As `decode`, for an image that Pillow has opened."""
    _check_size(image.height, image.width, max_pixels)
    try:
        return _upright_rgb(image)
    except Exception as error:
        raise DataError(f"it is a damaged image ({describe_exception(error)})") from None


def _upright_rgb(image: Image.Image) -> Pixels:
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):
        # Pillow's conversion would clip 16-bit grey.
        return np.repeat((np.asarray(upright) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    upright.info.pop("transparency", None)
    return np.array(upright if upright.mode == "RGB" else upright.convert("RGB"))
