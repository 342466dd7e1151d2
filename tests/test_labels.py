"""Where labels come from: the layouts of folders, and tables."""

import unicodedata
from pathlib import Path

import pytest

from cdfsl_jax import UserError
from cdfsl_jax.data import folders, label_tables, labels, sources
from cdfsl_jax.reporting.tables import csv_line


def tree(root, *places):
    for place in places:
        (root / place).mkdir(parents=True, exist_ok=True)
        (root / place / "0.png").touch()
    return root


CLEAR = {
    "a class called train": (["train", "bus"], {"train": 1, "bus": 1}),
    "TinyImageNet": (["n01/images", "n02/images"], {"n01": 1, "n02": 1}),
    "batches": (["ill/patient_1", "ill/patient_2", "well/2024-05-01", "well/2024-05-02"], {"ill": 2, "well": 2}),
    "a few more": (["cat", "cat/a", "cat/b", "dog", "owl/a", "owl/b"], {"cat": 3, "dog": 1, "owl": 2}),
    "a wrapper": (["pets/train/cat", "pets/train/dog"], {"cat": 1, "dog": 1}),
    "Omniglot": (
        ["Greek/character01", "Greek/character02", "Latin/character01"],
        {"Greek/character01": 1, "Greek/character02": 1, "Latin/character01": 1},
    ),
}
UNCLEAR = {
    "splits": (["train/cat", "train/dog", "val/cat", "val/dog"], "splits train, val.*such as .*train"),
    "splits of one class each": (["seg_test/cat", "seg_train/cat", "extra"], "splits seg_test, seg_train"),
    "splits without classes": (["Train", "Test"], "not named like classes"),
    "images and masks": (["images", "masks"], "not named like classes"),
    "domains": (["photo/cat", "photo/dog", "sketch/cat", "sketch/dog"], r"@1 for 'photo', .*@2 for 'cat'"),
    "digits": (["mnist/0", "mnist/1", "svhn/0", "svhn/1"], "do not show which"),
}


@pytest.mark.parametrize(("places", "sizes"), CLEAR.values(), ids=CLEAR)
def test_layouts_that_show_their_classes(tmp_path, places, sizes):
    for find in (folders.labelled, folders.labelled_if_possible):
        assert find(tree(tmp_path, *places)).class_sizes == sizes


@pytest.mark.parametrize(("places", "cause"), UNCLEAR.values(), ids=UNCLEAR)
def test_other_layouts_are_refused_or_left_unlabelled(tmp_path, places, cause):
    with pytest.raises(UserError, match=cause):
        folders.labelled(tree(tmp_path, *places))
    found = folders.labelled_if_possible(tmp_path)
    assert (len(found.names), found.labels) == (len(places), None)


def test_numbered_batches_are_classes_only_for_those_who_ask_for_labels(tmp_path):
    assert folders.labelled(tree(tmp_path, "subject1", "subject2")).labels == ["subject1", "subject2"]
    assert folders.labelled_if_possible(tmp_path).labels is None


def test_the_level_of_the_classes_can_be_given(tmp_path):
    tree(tmp_path, "photo/cat", "photo/dog", "sketch/cat")
    assert sources.at(f"{tmp_path}@1").labels == ["photo", "photo", "sketch"]
    assert sources.at(f"{tmp_path}@2").labels == ["cat", "dog", "cat"]
    assert sources.at(f"{tmp_path}@1+2").labels == ["photo/cat", "photo/dog", "sketch/cat"]
    with pytest.raises(UserError, match="level 3"):
        sources.at(f"{tmp_path}@3")
    assert sources.at(tree(tmp_path / "icons@2", "up")).labels == ["up"]


def test_spellings_of_one_name_are_one_class(tmp_path, capsys):
    found = folders.labelled(
        tree(tmp_path, "cat ", "cat /more", "Cat", "café", unicodedata.normalize("NFD", "café"), *"Aa")
    )
    assert found.class_sizes == {"cat": 3, "café": 2, "A": 1, "a": 1}
    assert "'cat ' = 'Cat'" in capsys.readouterr().err
    assert found.counts() == "7 images of 4 classes (1 to 3 each)"
    assert labels.spelled_like(["CAT.", "\uff43at", "a", "owl"], found.class_sizes) == ["cat", "cat", "a", "owl"]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "pics").mkdir()
    for name in ("a.png", "b.jpg", "c, é.png", "twin.png", "twin.jpg"):
        (tmp_path / "pics" / name).touch()

    def write(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return write


def read(file):
    found = sources.at(file)
    assert all(Path(name).is_file() for name in found.names)
    return [(Path(name).name, label) for name, label in zip(found.names, found.labels, strict=True)]


TABLES = {
    "plain": 'path,label\npics/b.jpg,dog\npics/a.png,cat\n"pics/c, é.png",dog',
    "semicolons": "sep=;\r\nFile Name;Class\r\npics\\a.png;cat\r\n;\r\npics\\b.jpg;dog\r\npics/c, é.png;Dog \r\n",
    "title": "My labels, by file\r\rid\tLABEL\timage_path\r1\tcat\tpics/a\r2\tdog\tpics/b\r3\tdog\tpics/c, é\r",
    "no header": "pics/a.png|cat\npics/B.JPG|dog\npics/c, e\u0301.png|dog\n./pics/a.png|cat\n",
    "predictions": "path,label,confidence\npics/a.png,cat,0.9\npics/twin.png,none of these,0.2\npics/twin.jpg,,\n"
    'path,label,confidence\npics/b.jpg,dog,1\n"pics/c, é.png",dog,1\ngone.png\n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_tables_as_spreadsheets_save_them(table, text, encoding):
    assert read(table(text, encoding)) == [("a.png", "cat"), ("b.jpg", "dog"), ("c, é.png", "dog")]


def test_paths_start_at_the_table_or_else_at_the_working_directory(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tree(tmp_path / "elsewhere", "pics", "new"))
    assert read(table(f"path,label\nnew/0.png,cat\n{tmp_path}/pics/a.png,dog")) == [("0.png", "cat"), ("a.png", "dog")]
    tree(tmp_path, "pics")
    assert sources.at(table("path,label\npics/0.png,cat")).names == [str(tmp_path / "pics/0.png")]


def test_a_table_as_a_pool_gives_every_row(table):
    found = sources.at(table("path,label\npics/a.png,\npics/b.jpg,dog"), labelled=False)
    assert (len(found.names), found.labels) == (2, None)


@pytest.mark.parametrize("text", ["=1+1", "-5", " @home", "\tx", "\uff0bone", "'tis", "''=", 'a "b", c', "two\nlines"])
def test_what_the_commands_write_reads_back_exactly(table, text):
    (entry,) = label_tables.parse(table(csv_line(["path", "label"]) + csv_line([text, text]))).entries()
    assert entry == (2, text, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\npics/a.png,\n", "no labels yet"),
        ("Title\nfoo,bar\npics/a.png,cat", "Line 2 .*'foo,bar'"),
        ("path,confidence\npics/a.png,1", "Line 1 .*which columns"),
        ("\npath,label,class\npics/a.png,cat,dog", "Line 2 .*'label' or 'class'"),
        ("path,label\n\npics/a.png,cat\npics/z.png,dog", "line 4: pics/z.png does not exist"),
        ("path,label\npics/twin,cat", r"line 2: pics/twin could be .*twin\.jpg or .*twin\.png"),
        ("path,label\npics/a.png,cat\npics/b,cat\npics/a,dog", "lines 2 and 4: pics/a is 'cat' and 'dog'"),
        ("path,label\n,cat", "Line 2 .*names no file"),
        ("path,label\npics/a.png,cat, large", "Line 2 .*more cells"),
        ('path,label\npics/a.png,"cat\npics/b.jpg,dog', "Line 2 .*quote"),
        ("path,label\npics/a.png,café", "Line 2 .*UTF-8"),
    ],
)
def test_faults_are_named_by_line(table, text, message):
    with pytest.raises(UserError, match=message):
        sources.at(table(text, "latin-1"))


def test_the_parsed_table_keeps_all_that_the_file_holds(table):
    parsed = label_tables.parse(table('Birds\r\nnote;Class;File\r\n"a\r\nb";owl;x.png\r\n\r\n;;y.png\r\n', "utf-8-sig"))
    assert (parsed.encoding, parsed.separator, parsed.line_end, parsed.title) == ("utf-8-sig", ";", "\r\n", "Birds\r\n")
    assert (parsed.header, parsed.path_column, parsed.label_column) == ((2, ("note", "Class", "File")), 2, 1)
    assert parsed.rows == ((3, ("a\r\nb", "owl", "x.png")), (5, ()), (6, ("", "", "y.png")))
    assert parsed.entries() == [(3, "x.png", "owl"), (6, "y.png", None)]
