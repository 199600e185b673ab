"""Converts an image in any of Pillow's modes to opaque 8-bit sRGB."""

from __future__ import annotations

import functools
import io

import numpy as np
from PIL import ExifTags, Image, ImageCms

from pipeline.errors import DataError
from pipeline.formats.images import Color, Pixels

_PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


def to_srgb(image: Image.Image | Pixels, profile: bytes | None, background: Color) -> Pixels:
    """Convert `image` to sRGB by its ICC `profile`, and lay it on `background` if it has transparency."""
    if isinstance(image, np.ndarray):
        if not profile or _transform(profile, "RGB") is None:
            return image
        image = Image.fromarray(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        grey = Image.getmodebase(image.mode) == "L"
        *bands, alpha = image.convert("LA" if grey else "RGBA").split()
        image = Image.merge("L" if grey else "RGB", bands)
    if profile and (transform := _transform(profile, image.mode)) is not None:
        image = transform.apply(image.convert(transform.input_mode))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, background), alpha)
    return np.array(image)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale a greyscale image of more than 8 bits down to 8. Pillow's own conversion would clip it."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if (bits := getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample)) and image.mode != "F":
        # TIFF states its depth, but nothing says what is white among signed or 32-bit numbers.
        white = 0 if image.mode == "I" else 2 ** bits[0] - 1
    if not (white and 0 <= values.min() <= values.max() <= white):
        raise DataError(
            f"it holds {values.dtype.name} measurements from {values.min()} to {values.max()}, and "
            "nothing says which are black and white; read it with Pillow and scale it in a map stage"
        )
    grey = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear))
    return grey


@functools.lru_cache(32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from the ICC `profile` to sRGB, or return `None` if the profile is sRGB already.

    As in browsers, a profile that is unreadable or does not suit `mode` is ignored, and gives `None` too.
    """
    described = _PROFILE_MODES.get(profile[16:20])
    base = mode if mode in ("CMYK", "LAB") else Image.getmodebase(mode)
    if described is None or base not in ({"RGB", "L", "P"} if described == "RGB" else {described}):
        return None
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), described, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    if described == "RGB":
        # Most photographs carry one of the many sRGB profiles, and applying it takes longer than decoding.
        probe = (np.indices((16, 16, 16), np.uint8) * 17).reshape(3, 64, 64).transpose(1, 2, 0)
        if np.abs(np.asarray(transform.apply(Image.fromarray(probe)), int) - probe).max() <= 1:
            return None
    return transform
