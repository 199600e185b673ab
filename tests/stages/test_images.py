import io
import pickle
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeline import Pipeline
from pipeline.errors import DataError, DefinitionError
from pipeline.stages.images import DecodeImage


def picture(height=48, width=64):
    """Red grows to the right and green downwards, so any turn or swap of channels shows."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[..., 0] = np.linspace(0, 255, width)
    pixels[..., 1] = np.linspace(0, 255, height)[:, None]
    return Image.fromarray(pixels)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decode(item, field=None, **options):
    return DecodeImage(field, **options).function()(item)


def assert_close(pixels, image):
    expected = np.asarray(image.convert("RGB"))
    assert (pixels.shape, pixels.dtype, pixels.flags.writeable) == (expected.shape, np.uint8, True)
    assert np.abs(pixels.astype(int) - expected).mean() < 3


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        ("WEBP", "RGB"),
        ("WEBP", "RGBA"),
        ("GIF", "P"),
        ("BMP", "RGB"),
    ],
)
def test_ordinary_files_become_rgb(format, mode):
    image = picture().convert(mode)
    assert_close(decode(saved(image, format, quality=95)), image)


def test_transparent_palettes_progressive_jpeg_and_deep_grey():
    palette = picture().convert("P")
    assert_close(decode(saved(palette, "PNG", transparency=bytes(range(256)))), palette)
    assert_close(decode(saved(picture(), "JPEG", progressive=True, quality=95) + b"trailer"), picture())
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert decode(saved(deep, "PNG")).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(picture(192, 256), format, exif=exif, quality=95)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert_close(decode(data), upright)
    assert_close(decode(data, size=(40, 30)), upright.resize((30, 40)))


def test_crop_keeps_the_proportions():
    assert_close(decode(saved(picture(), "PNG"), size=48, fit="crop"), picture().crop((8, 0, 56, 48)))


@pytest.mark.parametrize(("side", "options"), [(50, {}), (151, {"antialias": True})])
def test_fine_stripes_shrink_to_grey(side, options):
    stripes = np.zeros((250, 250), np.uint8)
    stripes[::2] = 255
    pixels = decode(saved(Image.fromarray(stripes), "PNG"), size=side, **options)
    assert 90 < pixels.min() <= pixels.max() < 165


def test_fields_paths_and_names(tmp_path):
    data = saved(picture(), "PNG")
    (tmp_path / "a.png").write_bytes(data)
    for value in (
        data,
        str(tmp_path / "a.png"),
        {"bytes": data, "path": None},
        np.frombuffer(data, np.uint8),
    ):
        item = {"png": value, "label": 1}
        result = decode(item, "png", into="image")
        assert list(result) == ["label", "image"]
        assert item["png"] is value
        assert_close(result["image"], picture())


@pytest.mark.parametrize(
    ("item", "field", "message"),
    [
        ({"image": b""}, "image", "it is empty"),
        ({"image": b"<html>"}, "image", "not a JPEG.*<html>"),
        ({"image": None}, "image", "it is None"),
        ({"image": "no/such.jpg"}, "image", r"no/such\.jpg.*No such file"),
        ({"image": np.array([b"a"], object)}, "image", "before batch"),
        ({"image": b""}, "imag", 'did you mean "image"'),
        ({"image": b""}, None, "say which one"),
        (b"", "image", "has no field"),
    ],
)
def test_what_is_not_an_image(item, field, message):
    with pytest.raises(DataError, match=message):
        decode(item, field)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_cut_file_is_refused(format):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    # The thumbnail in a camera's EXIF data has an end mark of its own.
    data = saved(noise, format, comment=b"\xff\xd9")
    for share in (0.01, 0.5, 0.95):
        with pytest.raises(DataError, match="damaged"):
            decode(data[: int(len(data) * share)])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_mutated_files_give_pixels_or_data_error(format):
    data, rng = saved(picture(8, 8), format), random.Random(0)
    for _ in range(200):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert decode(bytes(changed), size=4, max_pixels=10_000).shape == (4, 4, 3)
        except DataError as error:
            assert "cannot be decoded" in str(error)


def test_the_pixel_limit_is_read_from_the_header():
    jpeg, png = bytearray(saved(picture(), "JPEG")), bytearray(saved(picture(), "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    for data in (jpeg, png):
        with pytest.raises(DataError, match="60,000 by 60,000 pixels, which is over max_pixels=268,435,456"):
            decode(data)
    with pytest.raises(DataError, match="max_pixels=100"):
        decode(saved(picture(), "WEBP"), max_pixels=100)


def test_declaration():
    function = pickle.loads(pickle.dumps(DecodeImage(size=2).function()))
    assert function(saved(picture(), "JPEG")).shape == (2, 2, 3)
    with pytest.raises(DefinitionError, match="needs size"):
        DecodeImage("image", fit="crop")


@pytest.mark.anyio
async def test_in_a_pipeline():
    items = [{"image": saved(picture(20 + i), "JPEG") if i != 4 else b"?"} for i in range(6)]
    shapes = []
    with pytest.raises(DataError, match=r'stage "decode_image".* row 4: field "image" cannot be decoded'):
        async with Pipeline(items).decode_image("image", size=(8, 9)).batch(2).open() as run:
            async for batch in run:
                shapes.append(batch["image"].shape)
    assert shapes == [(2, 8, 9, 3)] * 2


def test_samples(samples):
    folder = samples / "images"
    for name in ("basn0g08.png", "basn6a08.png", "tbbn3p08.png"):
        assert decode(folder / name).shape == (32, 32, 3)
    with Image.open(folder / "basn0g16.png") as deep:
        assert np.abs(decode(folder / "basn0g16.png")[..., 1] - np.asarray(deep) / 257).max() <= 1
    with Image.open(folder / "pil_sample_cmyk.jpg") as cmyk:
        assert_close(decode(folder / "pil_sample_cmyk.jpg"), cmyk)
    assert decode(folder / "Landscape_6.jpg").shape == (1200, 1800, 3)
    with Image.open(folder / "Landscape_6.jpg") as photo:
        assert_close(decode(folder / "Landscape_6.jpg"), ImageOps.exif_transpose(photo))
