"""The feature cache changes no answer, embeds only what is new, stays small, and survives damage and company."""

import contextlib
import dataclasses
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from PIL import Image

import cdfsl_jax
from cdfsl_jax.data import listing
from cdfsl_jax.features import embedding
from cdfsl_jax.features.readouts import Adapted, AfterBlock, Plain, Readout, WithCues
from cdfsl_jax.inference import feature_cache, given, streaming
from cdfsl_jax.inference.store import Store
from tests import support


@pytest.fixture(scope="module")
def encoder(trained):
    return cdfsl_jax.load(trained)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("CDFSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features/features-1.sqlite"


@pytest.fixture
def images(data, tmp_path):
    return shutil.copytree(data / "test", tmp_path / "images")


@pytest.fixture
def embedded(monkeypatch):
    """Counts the images that went through the encoder since it was last asked."""
    seen, stream = [], embedding.embed_stream
    monkeypatch.setattr(
        embedding, "embed_stream", lambda *given: stream(*given[:2], (seen.append(1) or x for x in given[2]))
    )
    return lambda: (len(seen), seen.clear())[0]


def read(encoder, images, readout=Plain()):  # noqa: B008
    return streaming.read_out_signed(encoder, readout, given.listing(images), streaming.refuse)[1:]


def assert_equal(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, second)


@pytest.mark.parametrize("readout", [Plain(), WithCues(Adapted()), AfterBlock(2)], ids=repr)
def test_only_new_content_is_embedded_and_the_answer_is_a_fresh_ones(encoder, images, embedded, readout, monkeypatch):
    read(encoder, sorted(images.glob("*/*"))[::-3], readout)
    assert embedded() == 17
    mixed = read(encoder, images, readout)
    assert embedded() == 33
    moved = images.rename(images.with_name("moved"))
    cached = read(encoder, moved, readout)
    assert embedded() == 0
    monkeypatch.setenv(feature_cache.LIMIT_VARIABLE, "0")
    fresh = read(encoder, moved, readout)
    assert embedded() == 50
    assert_equal(mixed, fresh)
    assert_equal(cached, fresh)
    assert_equal(
        fresh[0],
        embedding.join(embedding.embed_stream(encoder.frozen, readout, given.listing(moved).read(encoder.framing))),
    )


def test_a_second_command_embeds_nothing_and_says_the_same(command, trained, images, embedded, tmp_path):
    pages = [Image.open(images / "j/00.png"), Image.open(images / "k/00.png")]
    pages[0].rotate(90).save(images / "j/pages.tif", save_all=True, append_images=pages)
    (images / "k/broken.png").write_text("404")
    for arguments in (
        ("fit", trained.workdir, "--support", images, "--out", tmp_path / "f.safetensors"),
        ("predict", tmp_path / "f.safetensors", images),
    ):
        first, _ = command(*arguments), embedded()
        second = command(*arguments)
        assert (embedded(), second.out) == (0, first.out)
        second.refused("2 pages after an image's first", "broken.png: empty")


def test_commands_and_classifiers_that_read_the_same_features_share_them(encoder, images, embedded):
    cdfsl_jax.embed(encoder, images, "centroid")
    for classifier in ("cued", "ridge", "tim"):
        cdfsl_jax.predict(encoder, images, images, classifier)
    assert embedded() == 50


@pytest.mark.parametrize("settled", [0, 10**12])
def test_a_rewritten_file_is_noticed_with_its_size_and_time_kept(encoder, tmp_path, monkeypatch, settled):
    monkeypatch.setattr(feature_cache, "_SETTLED_NANOSECONDS", settled)
    path, features = tmp_path / "a.bmp", []
    for colour in ("red", "blue"):
        Image.new("RGB", (24, 24), colour).save(path)
        os.utime(path, (1, 1))
        features.append(read(encoder, [path])[0])
        assert_equal(features[-1], read(encoder, [Image.open(path)])[0])
    assert not np.array_equal(*features)


def test_a_file_rewritten_while_it_is_read_poisons_nothing(encoder, images, monkeypatch):
    first, other, twin = images / "j/00.png", images / "k/00.png", shutil.copy(images / "j/00.png", images / "twin.png")
    with monkeypatch.context() as patch:
        decode = listing.read_image
        patch.setattr(listing, "read_image", lambda *given: (shutil.copy(other, first), decode(*given))[1])
        read(encoder, [first])
    assert_equal(read(encoder, [twin]), read(encoder, [Image.open(twin)]))


def test_settled_files_are_not_read_again(encoder, images, monkeypatch):
    monkeypatch.setattr(feature_cache, "_SETTLED_NANOSECONDS", 0)
    expected = read(encoder, images)
    monkeypatch.setattr(feature_cache, "_content", lambda _: pytest.fail("read again"))
    assert_equal(read(encoder, images), expected)


def test_whatever_changes_the_features_has_entries_of_its_own(encoder, images, embedded):
    def changed(**fields):
        return dataclasses.replace(encoder, frozen=encoder.frozen.replace(**fields))

    variants = [
        encoder,
        changed(variables=jax.tree.map(lambda x: x * 1.01, encoder.frozen.variables)),
        changed(whitening=encoder.frozen.whitening._replace(mean=encoder.frozen.whitening.mean + 1)),
        changed(mirrored=not encoder.frozen.mirrored),
        changed(model=dataclasses.replace(encoder.model, precision="bfloat16")),
        encoder.viewing(framing="centre"),
        encoder.viewing(range=(0, 9)),
        encoder.viewing(bands=(3, 2, 1)),
    ]
    for variant in variants:
        read(variant, [images / "j/00.png"])
        assert embedded() == 1
    read(dataclasses.replace(encoder, settings={}), [images / "j/00.png"])
    assert embedded() == 0


def test_an_edited_readout_of_ones_own_is_noticed(encoder, images, embedded):
    def own(factor):
        @dataclasses.dataclass(frozen=True)
        class Own(Readout):
            def __call__(self, encoder, pixels):
                return Plain()(encoder, pixels) * factor

        return WithCues(Own())

    once, twice, again = (read(encoder, images / "j", own(factor))[0]["features"] for factor in (1, 2, 2))
    assert embedded() == 20
    assert_equal((twice, again), (2 * once, 2 * once))


@pytest.mark.parametrize("damage", ["values", "garbage", "cut", "table", "schema", "folder"])
def test_damage_costs_time_alone(encoder, images, embedded, file, damage):
    expected = read(encoder, images)
    if damage in ("values", "table"):
        change = "UPDATE entries SET value = zeroblob(length(value))", "ALTER TABLE entries RENAME value TO other"
        with contextlib.closing(sqlite3.connect(file)) as database, database:
            database.execute(change[damage == "table"])
    elif damage == "schema":
        file.write_bytes(file.read_bytes().replace(b"CREATE TABLE", b"CREATE \xffABLE"))
    elif damage == "folder":
        file.unlink()
        file.mkdir()
    else:
        file.write_bytes(b"garbage" * 999 if damage == "garbage" else file.read_bytes()[:9000])
    assert_equal(read(encoder, images), expected)
    assert embedded() == 100
    assert_equal(read(encoder, images), expected)
    assert embedded() == 50 * (damage == "folder")


def test_entries_that_vanish_midway_are_embedded_again(encoder, images, file, monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_A_BATCH", 16)
    expected = read(encoder, images)[0]
    batches = streaming.read_out(encoder, Plain(), given.listing(images), streaming.refuse)
    first = next(batches)
    Store(file, 1).close()
    assert_equal(embedding.join(batch.output for batch in (first, *batches)), expected)


def test_the_least_recently_used_go_and_a_large_job_keeps_its_first_part(file):
    def entries(name, count):
        return {f"{name}{number}".encode(): bytes(3000) for number in range(count)}

    for name in ("kept", "stale"):
        Store(file, 10**6).put(entries(name, 100))
    Store(file, 10**6).mark_used(entries("kept", 100))
    store = Store(file, 10**6)
    store.put(entries("new", 100))
    kept, stale, new = (len(store.get(list(entries(name, 100)))) for name in ("kept", "stale", "new"))
    assert (kept, new) == (100, 100) and stale < 50
    for part in range(9):
        store.put(entries(f"large{part}-", 50))
    assert [len(store.get(list(entries(f"large{part}-", 50)))) for part in (0, 8)] == [50, 0]
    assert file.stat().st_size <= 10**6
    Store(file, 10**5)
    assert file.stat().st_size <= 10**5


def test_the_limit_comes_from_the_environment(encoder, images, file, monkeypatch):
    monkeypatch.setenv(feature_cache.LIMIT_VARIABLE, "0.0001")
    monkeypatch.setattr(streaming, "_MOST_A_BATCH", 4)
    assert len(read(encoder, images, WithCues(AfterBlock(1)))[1]) == 50
    assert 50_000 < file.stat().st_size <= 100_000
    monkeypatch.setenv(feature_cache.LIMIT_VARIABLE, "lots")
    with pytest.raises(cdfsl_jax.UserError, match=feature_cache.LIMIT_VARIABLE):
        read(encoder, images)


def test_many_writers_lose_nothing(file, capsys):
    def write(writer):
        store = Store(file, 10**8)
        for number in range(50):
            store.put({bytes([writer, number]): bytes([writer, number]) * 999})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    keys = [bytes([writer, number]) for writer in range(4) for number in range(50)]
    assert Store(file, 10**8).get(keys) == {key: key * 999 for key in keys}
    assert not capsys.readouterr().err


def test_two_commands_at_once(trained, images, tmp_path, embedded):
    started = [support.start(["embed", trained.workdir, images, "--out", tmp_path / f"{n}.npz"]) for n in "ab"]
    assert [(done.code, "Cannot use" in done.err) for done in map(support.finish, started)] == [(0, False)] * 2
    for name in "ab":
        assert_equal(np.load(tmp_path / f"{name}.npz")["features"], cdfsl_jax.embed(trained, images))
    assert embedded() == 0
