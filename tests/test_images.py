import dataclasses
import io
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from cdfsl_jax import UserError
from cdfsl_jax.data import colour, samples
from cdfsl_jax.data.images import BrokenImage, Framing, Reading, read_image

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
    "source", [CLEAR, saved(CLEAR), saved(CLEAR.quantize(8)), saved(CLEAR, "GIF"), saved(CLEAR, "TIFF")], ids=type
)
def test_transparency_goes_on_white(source):
    assert_reads_like(source, COLOUR)


def test_grey_transparency_goes_on_white():
    assert_reads_like(saved(CLEAR.convert("LA")), GREY)
    deep = np.asarray(GREY).astype(np.uint16) * 257
    assert_reads_like(saved(Image.fromarray(np.where(deep == 65535, 257, deep)), transparency=257), GREY)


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
    monkeypatch.setattr(samples, "MAX_PIXELS", 96 * 64 - 1)
    with pytest.raises(BrokenImage, match="limit of 6,143 pixels"):
        read_image(saved(COLOUR), FRAMING)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest", "lanczos"])
def test_the_whole_picture_is_a_plain_resize(interpolation):
    expected = COLOUR.resize((28, 28), Image.Resampling[interpolation.upper()])
    np.testing.assert_array_equal(read_image(saved(COLOUR), Framing(28, 32, "whole", interpolation)), expected)


def test_settings_are_checked_and_survive_json():
    reading = Reading((4, 3, 2), (0.0, 3000.0), colour_profiles=False)
    assert Reading(**json.loads(json.dumps(dataclasses.asdict(reading)))) == reading
    for make in (lambda: Framing(8, 8, "center"), lambda: Reading((0, 1, 2)), lambda: Reading(float_range=(1, 1))):
        with pytest.raises(UserError):
            make()


def ink(colour, mode="RGBA"):
    image = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(image).line((8, 8, 56, 40), colour, 5)
    return image.convert(mode)


def on(ground, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA")).convert("RGB")


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("colour", ["white", "yellow", (215, 215, 215), (255, 255, 255, 100)])
def test_light_ink_goes_on_black(colour, mode):
    assert_reads_like(saved(ink(colour, mode)), on("black", ink(colour, mode)))


def test_pale_cut_outs_and_rounded_pages_stay_on_white():
    cup = np.zeros((64, 64, 4), np.uint8)
    cup[12:52, 12:52] = np.linspace(200, 255, 40)[:, None, None]
    cup[12:52, 12:52, 3] = 255
    page = np.full((64, 64, 4), 255, np.uint8)
    page[:14, :14, 3] = page[:4, -4:, 3] = page[30, 20:40, :3] = 0
    for image in map(Image.fromarray, (cup, page)):
        assert_reads_like(saved(image), on("white", image))


def profile_with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


def linear_grey_profile():
    header = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()[4:128].replace(b"RGB ", b"GRAY")
    return struct.pack(">I", 156) + header + struct.pack(">I4sII", 1, b"kTRC", 144, 12) + b"curv" + bytes(8)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_colour_profiles_are_applied_unless_turned_off(kind):
    swapped = Image.fromarray(np.asarray(COLOUR)[..., ::-1])
    file = saved(swapped, kind, icc_profile=profile_with_red_and_blue_swapped(), quality=98)
    assert_reads_like(file, COLOUR)
    ignoring = Framing(32, 32, reading=Reading(colour_profiles=False))
    np.testing.assert_array_equal(read_image(file, ignoring), read_image(saved(swapped, kind, quality=98), FRAMING))


def test_grey_profiles_are_applied():
    pixels = read_image(saved(Image.new("L", (8, 8), 55), icc_profile=linear_grey_profile()), FRAMING)
    np.testing.assert_allclose(pixels, 128, atol=1)


def test_srgb_damaged_and_unsuitable_profiles_change_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"junk", srgb[:200], linear_grey_profile()):
        file = saved(COLOUR, icc_profile=profile)
        np.testing.assert_array_equal(read_image(file, FRAMING), read_image(COLOUR, FRAMING))


def test_a_profile_is_parsed_once():
    file = saved(COLOUR, icc_profile=profile_with_red_and_blue_swapped())
    colour._transform.cache_clear()
    for _ in range(3):
        read_image(file, FRAMING)
    assert colour._transform.cache_info().misses == 1


def test_ordinary_files_need_no_scientific_library(tmp_path):
    COLOUR.save(tmp_path / "a.jpg")
    COLOUR.save(tmp_path / "b.png")
    program = """import sys
from cdfsl_jax.data import folders, images, ranges
found = folders.unlabelled(sys.argv[1])
print(len(list(found.read(images.Framing(8, 8, reading=ranges.fit_range(found))))))
print(*{"tifffile", "pydicom", "imagecodecs"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split() == ["2"]
