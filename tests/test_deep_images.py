import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pydicom import encaps, uid

from cdfsl_jax import UserError
from cdfsl_jax.data import cache, decoding, folders
from cdfsl_jax.data.images import BrokenImage, Framing, Reading, read_image
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.data.ranges import fit_range

DOWN, ACROSS = np.mgrid[:48, :48] / 47
COLOUR = np.stack([ACROSS, DOWN, (ACROSS + DOWN < 0.6) * 1.0], -1)
GREY = (2 * ACROSS + DOWN).clip(0.2, 2.8) / 2.6 - 1 / 13
BANDS = np.dstack([GREY, COLOUR[..., ::-1], *[GREY] * 9])  # red, green and blue are 4, 3 and 2
PLAIN = {"photometric": "minisblack", "planarconfig": "contig"}


def framing(reading=None):
    return Framing(48, 48, reading=reading or Reading())


def listing(*sources):
    return Listing("the set", [str(place) for place in range(len(sources))], None, lambda name: sources[int(name)])


def read_set(*sources, bands=()):
    return list(listing(*sources).read(framing(fit_range(listing(*sources), Reading(bands)))))


def assert_shows(pixels, picture):
    assert np.abs(pixels - 255 * np.atleast_3d(picture)).mean() < 2.5


def spoiled(values, value, side=2):
    values = np.array(values, float)
    values[:side, :side] = value
    return values


@pytest.fixture
def tiff(tmp_path):
    def write(values, dtype, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tif"
        tifffile.imwrite(path, values.astype(dtype), **options)
        return path

    return write


def no_data(value):
    return {"extratags": [(42113, "s", 0, str(value), True)]}


TIFFS = {
    "12-bit colour": (COLOUR * 3000, "u2", {"photometric": "rgb", "compression": "lzw"}, COLOUR),
    "planes": (COLOUR.transpose(2, 0, 1) * 3000, "u2", {"photometric": "rgb", "planarconfig": "separate"}, COLOUR),
    "three plain bands": (COLOUR * 65535, "u2", PLAIN, COLOUR),
    "three plain bytes": (COLOUR * 255, "u1", PLAIN, COLOUR),
    "channels": (COLOUR.transpose(2, 0, 1) * 900, "u2", {"imagej": True, "metadata": {"axes": "CYX"}}, COLOUR),
    "float colour": (COLOUR, "f4", {"photometric": "rgb"}, COLOUR),
    "tiny doubles": (GREY * 1e-6, "f8", {"byteorder": ">"}, GREY),
    "overshoot": (spoiled(GREY, 1.15), "f4", {}, GREY),
    "hot pixels": (spoiled(GREY * 1000, 40000), "u2", {}, GREY),
    "saturated patch": (spoiled(GREY * 1000, 65535, 9), "u2", {}, spoiled(GREY, 1, 9)),
    "no data": (spoiled(GREY * 2000, 30000, 20), "i2", no_data(30000), spoiled(GREY, 0, 20)),
    "unmarked no data": (spoiled(GREY * 2000, -9999, 20), "f4", {}, spoiled(GREY, 0, 20)),
    "NaN": (spoiled(GREY * 50, np.nan, 20), "f4", no_data("nan"), spoiled(GREY, 0, 20)),
    "min is white": ((1 - GREY) * 4000, "u2", {"photometric": "miniswhite"}, GREY),
    "signed": (GREY * 255 - 128, "i1", {}, GREY),
    "thermal": (GREY * 900 + 29000, "u2", {"bigtiff": True, "tile": (16, 16)}, GREY),
    "turned": (np.rot90(GREY) * 999, "u2", {"extratags": [(274, "H", 1, 6, True)]}, GREY),
    "alpha": (
        np.dstack([GREY * 4000, spoiled(GREY * 0 + 65535, 0, 4)]),
        "u2",
        PLAIN | {"extrasamples": ["unassalpha"]},
        spoiled(GREY, 1, 4),
    ),
}


@pytest.mark.parametrize(("values", "dtype", "options", "picture"), TIFFS.values(), ids=TIFFS)
def test_tiffs(tiff, values, dtype, options, picture):
    assert_shows(*read_set(tiff(values, dtype, **options)), picture)


@pytest.mark.parametrize(
    ("values", "picture"), [(COLOUR * 4000, COLOUR), (np.dstack([GREY * 4000, GREY * 0 + 65535]), GREY)]
)
def test_16_bit_png_of_several_bands(values, picture):
    assert_shows(*read_set(imagecodecs.png_encode(values.astype("u2"))), picture)


def test_one_range_keeps_the_brightness_between_images(tiff):
    means = [pixels.mean() for pixels in read_set(*(tiff(GREY * top, "u2") for top in (1000, 4000, 4100)))]
    np.testing.assert_allclose(np.divide(means, means[0]), [1, 4, 4.1], rtol=0.01)


def test_one_wild_image_does_not_set_the_range(tiff):
    files = [tiff(GREY * top, "u2") for top in [60000] + [1000] * 60]
    assert fit_range(listing(*files)).integer_range == (0, 1000)


def test_each_kind_in_a_mixed_set_has_its_own_scale(tiff):
    mixed = (tiff(GREY * 3000, "u2"), tiff(GREY * 0.3, "f4"), tiff(GREY * 255, "u1"))
    for pixels in read_set(*mixed):
        assert_shows(pixels, GREY)


def test_a_fitted_range_is_kept_and_a_query_far_outside_it_is_said(tiff, capsys):
    reading = fit_range(listing(tiff(GREY * 1000, "u2")))
    queries = listing(tiff(GREY * 500, "u2"), tiff(GREY * 60000, "u2"))
    assert fit_range(queries, reading) == reading
    assert_shows(list(queries.read(framing(reading)))[0], GREY / 2)  # noqa: RUF015
    assert "1 deep image in the set lay far outside" in capsys.readouterr().err


def test_without_a_range_each_deep_query_is_scaled_alone_and_that_is_said(tiff, capsys):
    reading = fit_range(listing(tiff(GREY * 255, "u1")))
    assert reading == Reading()
    for pixels in listing(*(tiff(GREY * top, "u2") for top in (1000, 4000, 4100))).read(framing(reading)):
        assert_shows(pixels, GREY)
    assert "3 deep images in the set had no range" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "white"), [("f2", 1), ("f4", 1), ("f8", 1), ("f4", 255), ("i8", 255), ("u2", 65535)])
@pytest.mark.parametrize(("low", "high"), [(0, 255), (10, 40), (200, 230)])
def test_arrays_in_the_usual_scales_equal_the_8_bit_image(dtype, white, low, high, capsys):
    levels = np.rint(low + COLOUR * (high - low)).astype(np.uint8)
    array = (levels / (255 / white)).round(0 if white > 1 else 12).astype(dtype)
    for reading in (Reading(), *(fit_range(listing(examples)) for examples in (array, COLOUR / 3, COLOUR * 255))):
        np.testing.assert_array_equal(*listing(array).read(framing(reading)), levels)
    assert not capsys.readouterr().err


def test_resampled_float_arrays_are_not_stretched():
    assert_shows(*read_set(0.1 + COLOUR / 9), 0.1 + COLOUR / 9)


def test_fitting_opens_no_jpeg(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.JPG")
    monkeypatch.setattr(decoding, "opened", lambda *_: pytest.fail("opened"))
    assert fit_range(folders.unlabelled(tmp_path)) == Reading()


def test_bands_are_chosen_however_they_are_stored(tiff):
    first = BANDS.transpose(2, 0, 1) * 3000
    stored = (
        tiff(BANDS * 3000, "u2", **PLAIN),
        tiff(BANDS * 3000, "u2"),
        tiff(first, "u2"),
        tiff(first, "u2", planarconfig="separate"),
        tiff(np.stack([first, first[::-1]]), "u2", imagej=True, metadata={"axes": "ZCYX"}),
        tiff(BANDS[..., :4] * 255, "u1", photometric="rgb", extrasamples=["unassalpha"]),
        (BANDS * 3000).astype("u2"),
        tiff(COLOUR * 255, "u1", photometric="rgb"),
    )
    for pixels in read_set(*stored, bands=(4, 3, 2)):
        assert_shows(pixels, COLOUR)
    assert_shows(*read_set(stored[0], bands=(1,)), GREY)


def test_a_files_own_colours_are_followed(tiff):
    items = [
        f'<Item name="COLORINTERP" sample="{3 - n}" role="colorinterp">{name}</Item>'
        for n, name in enumerate(("Red", "Green", "Blue"))
    ]
    named = tiff(BANDS * 3000, "u2", extratags=[(42112, "s", 0, "".join(items), True)], **PLAIN)
    with_infrared = tiff(np.dstack([COLOUR, GREY]) * 3000, "u2", photometric="rgb", extrasamples=["unspecified"])
    for pixels in read_set(named, with_infrared):
        assert_shows(pixels, COLOUR)


def test_unclear_bands_are_asked_for_once(tiff, tmp_path):
    for _ in range(3):
        tiff(BANDS * 3000, "u2", **PLAIN)
    found = folders.unlabelled(tmp_path)
    for work in (lambda: fit_range(found), lambda: cache.decoded(found, framing())):
        with pytest.raises(UserError, match=r"^\S+\.tif: it has 13 bands[^\n]*--bands 4,3,2[^\n]*$") as error:
            work()
        assert not isinstance(error.value, BrokenImage)
    with pytest.raises(UserError, match="asks for band 14"):
        fit_range(found, Reading((14, 3, 2)))


def test_a_fourth_band_of_an_array_is_not_transparency():
    four = np.rint(np.dstack([COLOUR, GREY]) * 255).astype(np.uint8)
    with pytest.raises(UserError, match="4 bands"):
        read_image(four, framing())
    assert_shows(*read_set(four, bands=(1, 2, 3)), COLOUR)
    assert_shows(*read_set(np.dstack([COLOUR, GREY * 0 + 1])), COLOUR)


def test_other_files_and_pages_are_counted_in_one_line_each_time(tiff, tmp_path, capsys):
    tiff(np.stack([GREY, *[1 - GREY] * 4]) * 255, "u1")
    frames = [Image.new("L", (8, 8), level) for level in (0, 99)]
    frames[0].save(tmp_path / "moving.gif", save_all=True, append_images=frames[1:])
    for name in ("a.pdf", "b.pdf", "README", "Thumbs.db", ".hidden"):
        (tmp_path / name).write_text("text")
    for _ in range(2):
        assert_shows(cache.decoded(folders.unlabelled(tmp_path), framing()).take(np.array([0]))[0], GREY)
        assert capsys.readouterr().err == (
            f"Passed over in {tmp_path}: 3 other files (.pdf, no suffix) and 5 pages after an image's first.\n"
        )


def test_a_cut_tiff_is_broken(tiff):
    content = tiff(GREY * 3000, "u2").read_bytes()
    for length in (6, 60, len(content) // 2):
        with pytest.raises(BrokenImage):
            read_image(content[:length], framing())


def write_dicom(path, stored, dtype, photometric="MONOCHROME2", compressed=None, **elements):
    dataset, stored = pydicom.Dataset(), np.rint(stored).astype(dtype)
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(stored, photometric, min(12, 8 * stored.itemsize))
    for name, value in elements.items():
        dataset.add_new(name, "SS" if "Padding" in name else "DS", value)
    if compressed:
        dataset.file_meta.TransferSyntaxUID, encode = compressed
        dataset.PixelData = encaps.encapsulate([encode(stored.view("u2") & 4095)])
        dataset["PixelData"].is_undefined_length = True
    dataset.save_as(path, enforce_file_format=True)
    return path


def test_dicom_files_of_one_scan_read_alike_however_they_are_stored(tmp_path):
    units = GREY * 2000 - 1000
    lossless = (uid.JPEGLosslessSV1, lambda stored: imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=12))
    write_dicom(tmp_path / "IM0001", units, "i2")
    write_dicom(tmp_path / "1.2.840.17", (units + 1024) / 2, "u2", RescaleSlope=2, RescaleIntercept=-1024)
    write_dicom(tmp_path / "inverse.DCM", -1 - units, "i2", "MONOCHROME1")
    write_dicom(tmp_path / "padded.dcm", spoiled(units, -2000, 5), "i2", PixelPaddingValue=-2000)
    write_dicom(tmp_path / "lossless.dcm", units, "i2", compressed=lossless)
    write_dicom(tmp_path / "ls.dcm", units, "i2", compressed=(uid.JPEGLSLossless, imagecodecs.jpegls_encode))
    found = folders.unlabelled(tmp_path)
    reading = fit_range(found)
    assert (len(found.names), reading.integer_range) == (6, (-1000, 1000))
    for pixels in found.read(framing(reading)):
        assert_shows(pixels, GREY)


def test_dicom_colour_frames_and_window(tmp_path, capsys):
    assert_shows(*read_set(write_dicom(tmp_path / "a", np.stack([COLOUR, 1 - COLOUR]) * 255, "u1", "RGB")), COLOUR)
    assert "1 page after" in capsys.readouterr().err
    windowed = write_dicom(tmp_path / "b", GREY * 4000, "u2", WindowCenter=1000, WindowWidth=2000)
    assert_shows(read_image(windowed, framing()), (2 * GREY).clip(0, 1))


def test_a_dicom_compression_that_cannot_be_decoded_is_named(tmp_path):
    video = write_dicom(tmp_path / "a", GREY, "u2", compressed=(uid.MPEG2MPML, np.ndarray.tobytes))
    with pytest.raises(BrokenImage, match="compression, MPEG2"):
        read_image(video, framing())
