import hashlib
import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cdfsl_jax.data import cache, copies, folders, splits
from cdfsl_jax.data.images import Framing, read_image

FRAMING = Framing(64, 64)


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((128, 128), Image.Resampling.BICUBIC)


def sketch(seed):
    image = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).line(np.random.default_rng(seed).uniform(10, 118, 8).tolist(), "black", 3)
    return image


def sea(seed):
    return Image.fromarray(np.random.default_rng(seed).normal((40, 60, 90), 1, (128, 128, 3)).astype(np.uint8))


def form(seed):
    """One picture, with a small mark in one of its boxes."""
    image, x, y = photo(0).point(lambda level: 128 + level // 2), 8 + seed % 6 * 20, 8 + seed // 6 * 20
    ImageDraw.Draw(image).rectangle((x, y, x + 3, y + 3), "black")
    return image


def resaved(image, size=128, quality=50):
    file = io.BytesIO()
    image.resize((size, size)).save(file, "JPEG", quality=quality)
    return file.getvalue()


def decode(images, framing=FRAMING):
    return np.stack([read_image(image, framing) for image in images])


@pytest.mark.parametrize("draw", [photo, sketch])
@pytest.mark.parametrize(("size", "quality"), [(128, 50), (64, 90), (300, 75)])
def test_resaved_and_resized_copies_are_matched(draw, size, quality):
    originals = decode(draw(seed) for seed in range(30))
    others = decode(resaved(draw(seed), size, quality) for seed in range(20, 40))
    for pixels in (None, (others.__getitem__, originals.__getitem__)):
        found = copies.matches(copies.signatures(others), copies.signatures(originals), pixels)
        assert found.tolist() == [*range(20, 30), *[-1] * 10]


def test_signatures_match_across_sizes_of_encoder():
    small, large = (copies.signatures(decode(map(photo, range(9)), Framing(size, size))) for size in (32, 224))
    assert copies.matches(small, large).tolist() == list(range(9))


def test_flat_mirrored_recoloured_and_dimmed_pictures_are_distinct():
    plain = [Image.new("RGB", (9, 9), (level,) * 3) for level in (100, 101)]
    pixels = np.asarray(photo(0))
    images = decode([*map(sea, range(40)), *plain, pixels, pixels[:, ::-1], pixels[..., ::-1], pixels // 2, sea(0)])
    assert copies.groups(copies.signatures(images)).tolist() == [*range(46), 0]


def test_pixels_tell_apart_pictures_that_differ_in_one_detail():
    images = decode([*map(form, range(30)), resaved(form(7))])
    assert copies.groups(copies.signatures(images), images.__getitem__).tolist() == [*range(30), 7]


def test_many_lookalikes_under_several_labels_are_not_copies():
    signed = copies.signatures(decode(map(form, range(12))))
    assert np.bincount(copies.groups(signed)).max() > 4
    assert np.bincount(copies.groups(signed, labels=np.arange(12) % 2)).max() <= 2


def test_a_large_group_of_copies_is_one_group():
    images = decode([*(resaved(photo(1), quality=quality) for quality in range(50, 100)), *[photo(2)] * 9])
    assert copies.groups(copies.signatures(images), images.__getitem__).tolist() == [0] * 50 + [50] * 9


def test_lookalikes_cost_a_few_comparisons_each(monkeypatch):
    signed = copies.signatures(decode([photo(0)])).repeat(2000, 0)
    signed[:, :2] = np.arange(2000, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    compared = []
    monkeypatch.setattr(copies, "_agree_in_detail", lambda *_: compared.append(1) or False)
    assert (copies.matches(signed[:1000], signed[1000:], (np.asarray, np.asarray)) == -1).all()
    assert 1000 <= len(compared) <= 4000


def test_empty_sets():
    none, one = copies.signatures(np.empty((0, 8, 8, 3), np.uint8)), copies.signatures(decode([photo(0)]))
    assert (copies.matches(one, none).tolist(), len(copies.matches(none, one)), len(copies.groups(none))) == (
        [-1],
        0,
        0,
    )


def test_stored_signatures_keep_their_meaning():
    stored = np.frombuffer(
        bytes.fromhex("cc36eefb5f74f9d638d61e0368e89b28e3fe0b79c5583d98c377cd62154edbac0623efffbbebadca7d7284b1"),
        np.uint8,
    )
    assert copies.matches(copies.signatures(decode(map(photo, range(2)))), stored[None]).tolist() == [-1, 0]


@pytest.fixture
def sets(tmp_path):
    for seed, place in enumerate(["source/a"] * 4 + ["test/x"] * 4 + ["test/y"] * 4):
        (tmp_path / place).mkdir(parents=True, exist_ok=True)
        photo(seed).save(tmp_path / place / f"{seed}.png")
    return lambda **options: splits.load(
        {name: folders.labelled(tmp_path / name) for name in ("source", "test")}, FRAMING, **options
    )


def test_the_cache_holds_signatures_and_the_digests_of_stored_runs(sets, tmp_path):
    images = cache.decoded(folders.labelled(tmp_path / "test"), FRAMING).select(np.array([5, 2]))
    pixels = images.take(np.arange(2))
    assert copies.matches(copies.signatures(pixels), images.signatures).tolist() == [0, 1]
    assert images.digests.tolist() == [int.from_bytes(hashlib.sha256(image.data).digest()[:8]) for image in pixels]


def test_resaved_test_images_leave_training(sets, tmp_path):
    (tmp_path / "source/a/stray.jpg").write_bytes(resaved(photo(5), 100))
    assert sets().dropped == {"source": 1}
    assert sets(near_copies=False).dropped == {"source": 0}


def test_copies_inside_a_test_set_count_once_or_not_at_all(sets, tmp_path, capsys):
    shutil.copy(tmp_path / "test/x/4.png", tmp_path / "test/x/again.png")
    (tmp_path / "test/x/smaller.jpg").write_bytes(resaved(photo(4), 100))
    (tmp_path / "test/y/disputed.jpg").write_bytes(resaved(photo(5)))
    loaded = sets()
    assert sorted(name.rpartition("/")[2] for name in loaded.held_out["test"].names) == sorted(
        f"{seed}.png" for seed in (4, 6, 7, 8, 9, 10, 11)
    )
    assert loaded.describe()["test"]["duplicates_dropped"] == 4
    assert "as copies, 2 of them because their labels differ" in capsys.readouterr().err
    assert len(sets(near_copies=False).held_out["test"]) == 11
