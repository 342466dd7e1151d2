import os
from pathlib import Path

import pytest

from cdfsl_jax import UserError
from cdfsl_jax.data import table_listings
from cdfsl_jax.labelling.sheet import Sheet, identities

FILE = Path("labels.csv")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for name in "abcd":
        Path(f"scans/{name}.png").touch()


def write(sheet, path, label):
    sheet.write(identities([path])[0], path, label)


def read(file=FILE):
    listing = table_listings.labelled(file)
    return {Path(name).stem: label for name, label in zip(listing.names, listing.labels, strict=True)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_changed_rows_change(encoding):
    before = 'Survey\r\nNote;Class;File\r\n"two\nlines"; "é";scans\\a\r\n;;\r\n"x;y";;scans/b.png\r\n;;gone.png'
    FILE.write_bytes(before.encode(encoding))
    sheet = Sheet(FILE)
    write(sheet, "scans/b.png", "=1+1")
    write(sheet, "scans/c.png", "a;b")
    after = before.replace('"x;y";;', '"x;y";\'=1+1;') + '\r\n;"a;b";scans/c.png\r\n'
    assert FILE.read_bytes() == after.encode(encoding)
    assert read() == {"a": "é", "b": "=1+1", "c": "a;b"}
    assert sheet.labels == Sheet(FILE).labels


def test_every_row_of_an_image_is_changed():
    FILE.write_text("path,label\nscans/a.png,cat\npath,label\n./scans/a,cat\n")
    write(Sheet(FILE), "scans/a.png", "dog")
    assert read() == {"a": "dog"}


def test_a_row_that_was_added_leaves_no_trace():
    FILE.write_text("path,label\nscans/a.png,cat\n")
    sheet = Sheet(FILE)
    for label in ("dog", "", "owl", ""):
        write(sheet, "scans/b.png", label)
    assert FILE.read_text() == "path,label\nscans/a.png,cat\n"


def test_a_table_without_a_header_survives_losing_its_first_label():
    FILE.write_text("scans/a.png,cat\nscans/b.png,dog\n")
    write(Sheet(FILE), "scans/a.png", "")
    assert read() == {"b": "dog"}


@pytest.mark.parametrize(
    ("file", "rows", "written"),
    [
        ("out/labels.csv", "", "../scans/b.png"),
        ("out/labels.csv", "scans/a.png,cat\n", "scans/b.png"),
        ("out/labels.csv", "scans/a.png,\ngone.png,\n", "scans/b.png"),
        ("scans.csv", "a,cat\n", "b.png"),
        ("linked/labels.csv", "", "../../scans/b.png"),
    ],
)
def test_a_new_path_starts_where_the_others_do(file, rows, written):
    Path("out/deeper").mkdir(parents=True)
    Path("linked").symlink_to("out/deeper")
    Path(file).write_text(f"path,label\n{rows}")
    write(Sheet(file), "scans/b.png", "dog")
    assert Path(file).read_text().endswith(f"\n{written},dog\n")
    assert read(file)["b"] == "dog"


def test_a_file_that_has_changed_is_not_replaced():
    FILE.write_text("path,label\n")
    sheet = Sheet(FILE)
    FILE.write_text("path,label\nscans/a.png,cat\n")
    with pytest.raises(UserError, match="changed"):
        write(sheet, "scans/b.png", "dog")
    assert read() == {"a": "cat"}
    assert not sheet.labels


def test_a_failed_write_loses_nothing(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    FILE.write_text("path,label\nscans/a.png,cat\n")
    sheet = Sheet(FILE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space"):
        write(sheet, "scans/a.png", "dog")
    assert (read(), list(sheet.labels.values())) == ({"a": "cat"}, ["cat"])
    assert sorted(os.listdir()) == ["labels.csv", "scans"]  # noqa: PTH208


def test_a_private_file_stays_private():
    FILE.write_text("path,label\n")
    FILE.chmod(0o600)
    write(Sheet(FILE), "scans/a.png", "cat")
    assert FILE.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("path", [" spaced/e.png", "'=quoted/e.png", "=formula/e.png"])
def test_an_odd_path_reads_back(path):
    Path(path).parent.mkdir()
    Path(path).touch()
    FILE.write_text("path,label\n")
    write(Sheet(FILE), path, "cat")
    assert read() == {"e": "cat"}
