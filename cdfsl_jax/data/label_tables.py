"""Tables of paths and labels, as spreadsheets save them."""

import codecs
import csv
import dataclasses
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cdfsl_jax.data import decoding
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.files import PathLike

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
NONE_OF_THESE = "none of these"
FORMULA_STARTS = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")  # text that starts so is written after an apostrophe

_NO_LABEL = ("", NONE_OF_THESE, "#n/a", "n/a", "nan")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
# Headings in lower case without spaces or punctuation. A pattern counts where none before it matches.
_PATH_HEADINGS = (
    r"(image|img|photo|picture|file|imagefile|full|relative)?paths?|(image|img)?file(name)?s?|fname",
    r"(image|img|photo|picture)s?(name|id)?",
    r"id|name",
)
_LABEL_HEADINGS = (
    r"(image|class|true|correct|corrected|new)?labels?(name)?|class(es|name)?|category(name)?",
    r"(label|class|category)id|species|breed|diagnosis|dx|target|tag|annotation|prediction",
)


class Row(NamedTuple):
    line: int  # where it starts, from 1
    cells: tuple[str, ...]


class Entry(NamedTuple):
    line: int
    path: str  # as written
    label: str | None


@dataclasses.dataclass(frozen=True)
class LabelTable:
    """All that the file holds, so that it can be written back with only some cells changed."""

    file: str
    encoding: str  # Python's name for it, which writes the byte-order mark if there was one
    separator: str
    line_end: str
    title: str  # the text above the header, verbatim
    header: Row | None
    rows: tuple[Row, ...]  # below the header, empty ones included
    path_column: int
    label_column: int

    def entries(self) -> list[Entry]:
        """One for each row that names a file. Headers repeat where outputs were joined."""
        header = self.header.cells if self.header else None
        return [self._entry(row) for row in self.rows if row.cells != header and _width(row.cells)]

    def _entry(self, row: Row) -> Entry:
        where = f"Line {row.line} of {self.file}"
        width = len(self.header.cells) if self.header else 2
        require(
            _width(row.cells) <= width,
            f"{where} has more cells than there are columns. Put quotes round a cell that holds {self.separator!r}.",
        )
        cells = (*row.cells, *[""] * width)
        path, label = (_unguarded(cells[column].strip()) for column in (self.path_column, self.label_column))
        require(path, f"{where} names no file.")
        return Entry(row.line, path, None if " ".join(label.lower().split()) in _NO_LABEL else label)


def parse(file: PathLike) -> LabelTable:
    """Looks at no image. `table_listings` finds those."""
    file = os.fspath(file)
    text, encoding = _text(file)
    lines = list(io.StringIO(text, newline=""))
    start, separator, headed = _start(lines, file)
    rows = list(_rows(lines, start, separator, file))
    header = rows.pop(0) if headed else None
    columns = _columns(header, file) if header else (0, 1)
    line_end = lines[start].removeprefix(lines[start].rstrip("\r\n")) or "\n"
    return LabelTable(file, encoding, separator, line_end, "".join(lines[:start]), header, tuple(rows), *columns)


def _text(file: str) -> tuple[str, str]:
    require(Path(file).exists(), f"The table {file} does not exist.")
    content = Path(file).read_bytes()
    marks = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    encoding = next((name for mark, name in marks.items() if content.startswith(mark)), "utf-8")
    advice = 'Save it as "CSV UTF-8".'
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(content[: error.start + 1].splitlines())
        raise UserError(f"Line {line} of {file} is not {encoding.upper()} text. {advice}") from error
    require("\0" not in text, f"{file} is not UTF-8 text. {advice}")
    return text, encoding


def _start(lines: Sequence[str], file: str) -> tuple[int, str, bool]:
    """The first line that is a header or a row of file and label, its separator, and whether it is a header."""
    nearest = next((number for number, line in enumerate(lines) if line.strip()), None)
    if nearest is None:
        raise UserError(f"{file} is empty. A table of labels starts with the line path,label.")
    unclear = None
    for number, line in enumerate(lines[: nearest + _MOST_TITLE_LINES]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            paths, labels = _headed(cells, _PATH_HEADINGS), _headed(cells, _LABEL_HEADINGS)
            if paths and labels:
                return number, separator, True
            if unclear is None and _width(cells) == 2 and Path(cells[0].strip()).suffix.lower() in decoding.SUFFIXES:
                if number == nearest:
                    return number, separator, False
                unclear = number - 1
            if unclear is None and (paths or labels):
                unclear = number
    unclear = nearest if unclear is None else unclear
    raise UserError(
        f"Line {unclear + 1} of {file} does not show which columns hold the files and the labels: "
        f"{lines[unclear].strip()[:100]!r}. Head them path and label."
    )


def _headed(cells: Sequence[str], patterns: Sequence[str]) -> list[int]:
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    for pattern in patterns:
        if columns := [column for column, heading in enumerate(headings) if re.fullmatch(pattern, heading)]:
            return columns
    return []


def _columns(header: Row, file: str) -> list[int]:
    chosen = []
    for patterns, content in ((_PATH_HEADINGS, "files"), (_LABEL_HEADINGS, "labels")):
        columns = _headed(header.cells, patterns)
        names = " or ".join(repr(header.cells[column]) for column in columns)
        require(len(columns) == 1, f"Line {header.line} of {file}: the {content} could be in {names}. Rename one.")
        chosen += columns
    return chosen


def _rows(lines: Sequence[str], start: int, separator: str, file: str) -> Iterator[Row]:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield Row(line, tuple(cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"Line {line} of {file} has a quote that does not close at the end of its cell.") from error


def _width(cells: Sequence[str]) -> int:
    """Up to the last cell that holds anything."""
    return max((column for column, cell in enumerate(cells, 1) if cell.strip()), default=0)


def guarded(text: str) -> str:
    """With an apostrophe before a formula, and before what would read as a formula that has been given one."""
    return f"'{text}" if text.lstrip("' ").startswith(FORMULA_STARTS) else text


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and guarded(cell[1:]) == cell else cell
