import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cdfsl_jax.data import images
from cdfsl_jax.data.images import BrokenImage, Framing, read_image

FRAMING = Framing(32, 32)


def drawing(background="white"):
    image = Image.new("RGBA", (96, 64), background)
    ImageDraw.Draw(image).rectangle((20, 8, 44, 30), fill=(220, 30, 30, 255))
    ImageDraw.Draw(image).rectangle((50, 36, 76, 58), fill=(0, 0, 0, 255))
    return image


COLOUR, GREY, CLEAR = drawing().convert("RGB"), drawing().convert("L"), drawing((0, 0, 0, 0))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def assert_reads_like(source, reference):
    difference = read_image(source, FRAMING).astype(int) - read_image(reference, FRAMING)
    assert np.abs(difference).mean() < 2.5


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA"])
def test_formats(kind):
    assert_reads_like(saved(COLOUR, kind, quality=98), COLOUR)


def test_cmyk():
    assert_reads_like(saved(COLOUR.convert("CMYK"), "JPEG", quality=98), COLOUR)


@pytest.mark.parametrize(
    "source", [CLEAR, saved(CLEAR), saved(CLEAR.quantize(8)), saved(CLEAR, "GIF"), np.array(CLEAR)], ids=type
)
def test_transparency_goes_on_white(source):
    assert_reads_like(source, COLOUR)


def test_grey_transparency_goes_on_white():
    assert_reads_like(saved(CLEAR.convert("LA")), GREY)
    deep = np.asarray(GREY).astype(np.uint16) * 257
    assert_reads_like(saved(Image.fromarray(np.where(deep == 65535, 9, deep)), transparency=9), GREY)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation(orientation, kind):
    upright = np.asarray(COLOUR)
    turned = upright.swapaxes(0, 1)
    stored = [
        upright,
        upright[:, ::-1],
        upright[::-1, ::-1],
        upright[::-1],
        turned,
        turned[::-1],
        turned[::-1, ::-1],
        turned[:, ::-1],
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 98} if kind in ("JPEG", "WEBP") else {}
    assert_reads_like(saved(Image.fromarray(stored[orientation - 1]), kind, exif=exif, **options), COLOUR)


@pytest.mark.parametrize(
    ("dtype", "white"), [("u2", 65535), (">u2", 65535), ("u2", 4095), ("i4", 65535), ("f4", 1), ("f4", 255)]
)
def test_deep_images_are_scaled(dtype, white):
    samples = (np.asarray(GREY) / 255 * white).astype(dtype)
    assert_reads_like(saved(Image.fromarray(samples), "TIFF"), GREY)
    assert_reads_like(samples, GREY)


def test_a_dim_16_bit_image_stays_dim():
    dim = np.asarray(GREY) // 4
    assert_reads_like(saved(Image.fromarray(dim.astype(np.uint16) * 257)), dim)


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 2), (2000, 1500)])
def test_any_size_and_aspect(size):
    assert (read_image(saved(Image.new("RGB", size, (10, 20, 30))), FRAMING) == (10, 20, 30)).all()


def test_framing_is_resize_then_centre_crop():
    expected = np.asarray(COLOUR.resize((48, 32), Image.Resampling.BICUBIC))[2:30, 10:38]
    np.testing.assert_allclose(read_image(COLOUR, Framing(28, 32)), expected, atol=1)


@pytest.mark.parametrize(
    ("source", "cause"),
    [(b"", "empty"), (b"<html>", "format"), (saved(COLOUR, "JPEG")[:-150], "runcated"), (np.zeros((3, 9, 9)), "shape")],
    ids=["empty", "html", "truncated", "channels-first"],
)
def test_broken_images_name_the_cause(source, cause):
    with pytest.raises(BrokenImage, match=cause):
        read_image(source, FRAMING)


def test_pixel_limit(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 96 * 64 - 1)
    with pytest.raises(BrokenImage, match="limit of 6,143 pixels"):
        read_image(saved(COLOUR), FRAMING)
