"""Resizes images bilinearly. As in Pillow and torchvision, the filter widens along an axis that shrinks."""

from __future__ import annotations

from typing import Literal

import numpy as np
from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from pipeline.formats.images import Pixels

_LARGEST_FAST = 1 << 23
"""Pillow resizes images of more pixels, because the fast resizer ends the process if memory runs out."""

_BILINEAR = Image.Resampling.BILINEAR
_ANTIALIASED = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))


def resize(pixels: Pixels, size: tuple[int, int], fit: Literal["stretch", "crop"], antialias: bool) -> Pixels:
    """Resize to `size`, as (height, width). "crop" keeps the proportions by cutting both ends equally."""
    height, width = pixels.shape[:2]
    if fit == "crop":
        scale = min(height / size[0], width / size[1])
        kept_height, kept_width = (max(1, round(side * scale)) for side in size)
        top, left = (height - kept_height) // 2, (width - kept_width) // 2
        pixels = pixels[top : top + kept_height, left : left + kept_width]
        height, width = kept_height, kept_width
    # Sampling would skip whole pixels once an axis shrinks by more than two.
    if not antialias and max(height / size[0], width / size[1]) < 2:
        whole = (0, 0, width, height)
        return np.array(
            Image.fromarray(pixels).transform(size[::-1], Image.Transform.EXTENT, whole, _BILINEAR)
        )
    if max(height, size[0]) * max(width, size[1]) > _LARGEST_FAST:
        return np.array(Image.fromarray(pixels).resize(size[::-1], _BILINEAR))
    source = ImageData(width, height, PixelType.U8x3, _as_bytes(pixels))
    del pixels  # The resizer can then work in memory that is in the cache.
    target = ImageData(size[1], size[0], PixelType.U8x3)
    Resizer().resize(source, target, _ANTIALIASED)
    resized = np.empty((*size, 3), np.uint8)
    resized.data.cast("B")[:] = target.get_buffer()  # NumPy's own copy would give up the GIL.
    return resized


def _as_bytes(pixels: Pixels) -> bytes:
    base: object = pixels.base
    whole = pixels.flags.c_contiguous
    return base if whole and type(base) is bytes and len(base) == pixels.nbytes else pixels.tobytes()
