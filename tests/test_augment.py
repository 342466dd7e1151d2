import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from cdfsl_jax.data import augment
from cdfsl_jax.data.augment import Augmentation

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 12, 12, 3), np.uint8)
NOTHING = {"min_area": 1, "aspect": 1, "flip": 0, "jitter": 0}


def augmented(pixels=PIXELS, **settings):
    run = jax.jit(augment.augment, static_argnums=(2, 3))
    return np.asarray(run(jax.random.key(0), pixels, 12, Augmentation(**NOTHING | settings)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, PIXELS),
        ({"flip": 1}, PIXELS[:, :, ::-1]),
        ({"invert": 1}, 255 - PIXELS),
        ({"grey": 1}, (PIXELS @ [0.299, 0.587, 0.114])[..., None].repeat(3, -1)),
    ],
)
def test_each_setting_alone(settings, expected):
    np.testing.assert_allclose(augmented(**settings), expected / 255, atol=1e-5)


def test_each_image_gets_its_own_draw_within_range():
    images = augmented(PIXELS[:1].repeat(64, 0), min_area=0.3, aspect=1.3, jitter=0.5, hue=0.2, blur=0.5)
    assert len(np.unique(images.sum((1, 2, 3)))) == 64
    assert images.min() >= 0 and images.max() <= 1


def test_a_crop_is_pillows_antialiased_resize_of_a_box():
    plane = np.random.default_rng(1).random((40, 40), np.float32)
    weights = np.asarray(augment.resampling(np.array([0.2]), np.array([0.6]), np.ones(1), 40, 10))[0]
    expected = Image.fromarray(plane).resize((10, 10), Image.Resampling.BILINEAR, (8, 8, 32, 32))
    np.testing.assert_allclose(weights @ plane @ weights.T, expected, atol=1e-5)


@pytest.mark.parametrize(("slope", "steepest"), [(0.3, 0.3), (-0.3, 0.4), (0.0, 0.1), (-7.0, 1e16), (2.0, 2.0)])
def test_a_shear_is_scipys(slope, steepest):
    images, matrix = PIXELS[:1] / np.float32(255), [[1, slope], [0, 1]]
    expected = ndimage.affine_transform(images[0, ..., 0], matrix, (-slope * 5.5, 0), order=1, mode="nearest")
    np.testing.assert_allclose(augment._shear(images, 1, np.array([slope]), steepest)[0, ..., 0], expected, atol=1e-5)


@pytest.mark.parametrize("size", [8, 12, 20])
def test_the_plain_image_is_a_linear_resize(size):
    expected = jax.image.resize(PIXELS / np.float32(255), (64, size, size, 3), "linear")
    np.testing.assert_allclose(augment.plain(PIXELS, size), expected, atol=1e-5)


def test_hue_turns_red_towards_the_other_primaries_and_leaves_grey_alone():
    colours = np.broadcast_to(np.array([[160, 100, 100]] * 6 + [[90, 90, 90]] * 6, np.uint8), (64, 12, 12, 3))
    turned = augmented(colours, hue=0.5)[:, 0]
    assert set(turned[:, 0].argmax(-1)) == {0, 1, 2}
    np.testing.assert_allclose(turned[:, 0].std(-1), np.std([160, 100, 100]) / 255, atol=1e-5)
    np.testing.assert_allclose(turned[:, -1], 90 / 255, atol=1e-5)


def test_an_outline_is_dark_on_the_edge_alone():
    halves = np.zeros((1, 12, 12, 3), np.uint8)
    halves[:, :, 6:, 0] = 90
    np.testing.assert_allclose(augmented(halves, outline=1)[0, 3, :, 1], [1] * 5 + [0] * 2 + [1] * 5, atol=1e-5)


def test_rotations_match_numpy():
    turns = np.arange(64) % 4
    np.testing.assert_array_equal(
        augment.rotate(PIXELS, turns), [np.rot90(p, t) for p, t in zip(PIXELS, turns, strict=True)]
    )
    np.testing.assert_array_equal(augment.rotate(PIXELS, 3), np.rot90(PIXELS, 3, (1, 2)))
