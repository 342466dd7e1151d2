import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from cdfsl_jax import UserError
from cdfsl_jax.data import cache, folders, listing, sources, splits
from cdfsl_jax.data.images import Framing, read_image
from cdfsl_jax.data.sampling import Episodes, Groups, Shuffled
from cdfsl_jax.data.sources import DataSpec
from tests.support import write_classes

FRAMING = Framing(16, 16)


@pytest.fixture
def folder(tmp_path):
    return write_classes(tmp_path / "images", ["cat", "猫 é"], 4, seed=0)


def decoded(folder):
    return cache.decoded(folders.labelled(folder), FRAMING)


def everything(images):
    return images.take(np.arange(len(images)))


def test_clutter_links_and_letter_case(folder, tmp_path):
    for clutter in (".DS_Store", "cat/._00.png", "cat/Thumbs.db", "notes.txt", "__MACOSX/a.png", ".git/a.png"):
        (folder / clutter).parent.mkdir(exist_ok=True)
        (folder / clutter).write_bytes(b"junk")
    (folder / "cat/00.png").rename(folder / "cat/UPPER.PNG")
    (folder / "cat/loop").symlink_to(folder)
    (folder / "linked").symlink_to(write_classes(tmp_path / "elsewhere", ["dog"], 2, seed=1) / "dog")
    assert folders.labelled(folder).class_sizes == {"cat": 4, "猫 é": 4, "linked": 2}
    assert len(folders.unlabelled(folder).names) == 10


def test_cache_holds_what_the_reader_gives_and_decodes_once(folder, monkeypatch):
    images = decoded(folder)
    np.testing.assert_array_equal(everything(images), [read_image(name, FRAMING) for name in images.names])
    assert images.labels.tolist() == [0] * 4 + [1] * 4
    monkeypatch.setattr(listing, "read_image", lambda *_: pytest.fail("decoded again"))
    assert decoded(folder).fingerprint == images.fingerprint


def test_cache_notices_a_rewrite_of_the_same_size_and_time(folder):
    path = folder / "cat/same.bmp"
    Image.new("RGB", (9, 9), "red").save(path)
    before, stamp = decoded(folder).fingerprint, path.stat()
    Image.new("RGB", (9, 9), "blue").save(path)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert decoded(folder).fingerprint != before


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:50] + bytes([b[50] ^ 1]) + b[51:]])
def test_damaged_cache_is_rebuilt(folder, damage):
    images = decoded(folder)
    expected = everything(images)
    images.file.write_bytes(damage(images.file.read_bytes()))
    np.testing.assert_array_equal(everything(decoded(folder)), expected)


@pytest.mark.parametrize("built", [True, False])
def test_hosts_check_a_shared_cache_at_the_same_time(folder, monkeypatch, built):
    """Without a cache, all three find that out together. One builds it, and the other two check it together."""
    if built:
        decoded(folder)
    together = {False: threading.Barrier(3), True: threading.Barrier(3 if built else 2)}
    verify, build, builds = cache._verified_index, cache._build, []

    def verify_together(file):
        index = verify(file)
        together[index is not None].wait(timeout=20)
        return index

    monkeypatch.setattr(cache, "_verified_index", verify_together)
    monkeypatch.setattr(cache, "_build", lambda *arguments: builds.append(1) or build(*arguments))
    with ThreadPoolExecutor(3) as hosts:
        assert len({images.fingerprint for images in hosts.map(decoded, [folder] * 3)}) == 1
    assert len(builds) == (not built)


def test_broken_files_are_skipped_and_listed_until_they_are_most(folder, capsys):
    (folder / "cat/bad.jpg").write_text("404")
    (folder / "cat/gone.jpg").symlink_to(folder / "nothing")
    images = decoded(folder)
    assert (len(images), len(images.broken)) == (8, 2)
    assert "bad.jpg" in capsys.readouterr().err
    for number in range(7):
        (folder / f"cat/bad{number}.jpg").touch()
    with pytest.raises(UserError, match="9 of the 17"):
        decoded(folder)


def load(source, test, pool=None):
    spec = DataSpec("folders", source=str(source), test=str(test), unlabelled=str(pool or source))
    return splits.load({name: sources.find(spec, name) for name in ("source", "unlabelled", "test")}, FRAMING)


def test_stray_copies_of_test_images_are_dropped_even_when_re_encoded(folder, data):
    Image.open(data / "test/j/00.png").save(folder / "cat/stray.bmp")
    loaded = load(folder, data / "test")
    assert loaded.dropped == {"source": 1, "unlabelled": 1}
    assert not any("stray.bmp" in name for images in loaded.training.values() for name in images.names)
    assert len(loaded.held_out["test"]) == 50


def test_many_copies_are_refused(folder, data):
    shutil.copytree(data / "test/j", folder / "cat/more")
    with pytest.raises(UserError, match="10 of the 50 test images"):
        load(data / "source", data / "test", pool=folder)


def test_the_pools_folder_names_do_not_reach_training(folder, data):
    before = load(data / "source", data / "test", folder).training["unlabelled"]
    (folder / "cat").rename(folder / "猫 é" / "deeper")
    after = load(data / "source", data / "test", folder).training["unlabelled"]
    assert before.fingerprint == after.fingerprint
    assert not after.labels.any()


def test_smaller_pools_are_subsets(data):
    pools = [
        sources.find(DataSpec("folders", unlabelled=str(data / "unlabelled"), pool_classes=n), "unlabelled")
        for n in (1, 3)
    ]
    assert [len(pool.names) for pool in pools] == [10, 30]
    assert set(pools[0].names) < set(pools[1].names)
    assert pools[0].labels is None


@pytest.mark.parametrize("table", ["filename,label\n{}\n", "\ufeffFilename,Label\r\n{}\r\n,\r\n"])
def test_both_miniimagenet_layouts_give_the_same_images(folder, tmp_path, table):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/train").symlink_to(folder)
    (tmp_path / "b/images").mkdir(parents=True)
    rows = [f"{path.parent.name}{path.name},{path.parent.name}" for path in folder.glob("*/*")]
    for path in folder.glob("*/*"):
        shutil.copy(path, tmp_path / "b/images" / f"{path.parent.name}{path.name}")
    (tmp_path / "b/train.csv").write_text(table.format("\n".join(rows)))
    first, second = (
        cache.decoded(sources.find(DataSpec("miniimagenet", str(tmp_path / name)), "source"), FRAMING) for name in "ab"
    )
    assert first.fingerprint == second.fingerprint


LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(6), [5, 9, 6, 5, 20, 8]))


@pytest.mark.parametrize("size", [7, 120])
def test_shuffled_shows_each_image_once_an_epoch(size):
    draw = Shuffled("source", size).bind(LABELS, (0,))
    epochs = np.concatenate([draw(step) for step in range(len(LABELS))]).reshape(size, -1)
    assert (np.sort(epochs) == np.arange(len(LABELS))).all()
    assert (epochs[0] != epochs[1]).any()


def test_training_episodes_have_distinct_classes_and_images():
    draw = Episodes("source", 2, 4, 5).bind(LABELS, (0,))
    for step in range(20):
        for episode in draw(step).reshape(2, 4, 5):
            assert len(set(episode.ravel())) == 20
            assert (LABELS[episode] == LABELS[episode[:, :1]]).all()
            assert len(set(LABELS[episode[:, 0]])) == 4


def test_groups_take_four_of_a_cluster_and_one_of_an_outlier():
    labels = np.concatenate([LABELS, 6 + np.arange(10)])
    rows = Groups("unlabelled", 34, 4).bind(labels, (0,))(3)
    assert np.bincount(labels[rows]).tolist() == [4] * 6 + [1] * 10
    assert len(Groups("unlabelled", 10, 4).bind(np.zeros(50, int), (0,))(0)) == 10
