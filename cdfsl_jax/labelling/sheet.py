"""The user's table of labels, changed one row at a time. All other rows stay as they are, to the byte."""

import contextlib
import csv
import dataclasses
import io
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from cdfsl_jax import files
from cdfsl_jax.data import label_tables, table_listings
from cdfsl_jax.data.label_tables import Entry, LabelTable, Row
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.reporting import tables

HEADER = ("path", "label")

_TRIED_ALONE = 10


def identities(paths: Sequence[str]) -> list[str]:
    """The same for every way to a file. Links to one file stay apart, as they do in folders."""
    parts = [os.path.split(path) for path in paths]
    real = {folder: os.path.realpath(folder) for folder in {folder for folder, _ in parts}}
    return [f"{real[folder].rstrip(os.sep)}{os.sep}{name}" for folder, name in parts]


def cell(path: str) -> str:
    """A path in a form that the reader of tables, which strips cells, takes as it is."""
    return f"./{path}" if path[0].isspace() or path[0] == "'" else path


@dataclasses.dataclass(frozen=True)
class _Line:
    text: str
    cells: tuple[str, ...] = ()


class Sheet:
    """The table as it was when it was read. Images are named by their `identities`."""

    def __init__(self, file: files.PathLike) -> None:
        self.file = Path(file)
        require(self.file.is_file(), f"The table {file} does not exist.")
        self._content = self.file.read_bytes()
        self._table = table = label_tables.parse(file)
        entries = table.entries()
        self.start, paths = _located(table, entries)
        self.labels: dict[str, str] = {}
        self.spellings: dict[str, str] = {}  # of the paths, by which `predict` orders its examples
        if any(entry.label for entry in entries):
            support = table_listings.labelled(file)
            self.spellings = dict(zip(identities(support.names), support.names, strict=True))
            self.labels = dict(zip(identities(support.names), support.labels or [], strict=True))
        require(self.is_current(), f"{file} changed while it was being read.")

        self._lines = _lines(self._content.decode(table.encoding), table)
        numbers = {row.line: number for number, row in enumerate(table.rows, 1)}
        self._rows: dict[str, list[int]] = {}
        for entry, image in zip(entries, identities(paths), strict=True):
            self._rows.setdefault(image, []).append(numbers[entry.line])
        self.labels = {image: self.labels[image] for image in self._rows if image in self.labels}
        self._added: set[str] = set()

    def is_current(self) -> bool:
        return self.file.is_file() and self.file.read_bytes() == self._content

    def declined(self) -> list[str]:
        """The images that have a word such as N/A in place of a label."""
        return [image for image in self._rows if image not in self.labels and self.written(image)]

    def written(self, image: str) -> str:
        """The text of its label's cell."""
        column = self._table.label_column
        cells = [cell for row in self._rows.get(image, ()) for cell in self._lines[row].cells[column : column + 1]]
        return self.labels.get(image) or max(cells, default="").strip()

    def reads_as(self, text: str) -> str | None:
        """The label that `text` would be, once written and read again."""
        row = Row(0, self._row((), "image", text).cells)
        return dataclasses.replace(self._table, rows=(row,)).entries()[0].label

    def write(self, image: str, path: str, text: str) -> None:
        """Saves `text` as the label of `image`, which lies at `path`. If that fails, nothing has changed."""
        lines, rows = self._lines.copy(), self._rows.get(image, [])
        spelt = self._relative(path, image)
        for row in rows:
            lines[row] = self._row(lines[row].cells, None, text)
            if image in self._added and not text:
                lines[row] = _Line("")
        if not rows:
            lines.append(self._row((), cell(spelt), text))
        table = self._table
        if table.header is None and not text:  # only a label in its first row shows what such a table is
            lines[0] = _Line(lines[0].text + self._row((), *HEADER).text)
            table = dataclasses.replace(table, header=Row(0, HEADER))
        self._save("".join(line.text for line in lines).encode(table.encoding))

        self._lines, self._table = lines, table
        if not rows:
            self._rows[image] = [len(lines) - 1]
            self._added.add(image)
        elif image in self._added and not text:
            del self._rows[image]
        if label := self.reads_as(text):
            self.labels[image] = label
            self.spellings.setdefault(image, str(self.start / spelt))
        else:
            self.labels.pop(image, None)

    def _relative(self, path: str, image: str) -> str:
        start, whole = self.start.absolute(), Path(path).absolute()
        if whole.is_relative_to(start):
            return whole.relative_to(start).as_posix()
        return os.path.relpath(image, start.resolve()) if whole.drive == start.drive else image

    def _row(self, cells: Sequence[str], path: str | None, label: str) -> _Line:
        table = self._table
        changed = [*cells, *[""] * (len(table.header.cells if table.header else HEADER) - len(cells))]
        guarded_path, changed[table.label_column] = next(csv.reader([tables.csv_line([path, label])]))
        if path:
            changed[table.path_column] = guarded_path
        text = io.StringIO()
        csv.writer(text, delimiter=table.separator).writerow(changed)
        return _Line(text.getvalue().removesuffix("\r\n") + table.line_end, tuple(changed))

    def _save(self, content: bytes) -> None:
        require_writable(self.file)
        with files.replacing(self.file) as scratch, scratch.open("wb") as file:
            shutil.copymode(self.file, scratch)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            file.close()
            require(self.is_current(), f"{self.file} changed just now, so this label was not saved. Give it again.")
        self._content = content


def require_writable(file: Path) -> None:
    require(os.access(file, os.W_OK) and os.access(file.resolve().parent, os.W_OK), f"{file} is read-only.")


def _lines(text: str, table: LabelTable) -> list[_Line]:
    """All that is above the first row, and then each row."""
    lines = list(io.StringIO(text if text.endswith(("\r", "\n")) else text + table.line_end, newline=""))
    starts = [0, *(row.line - 1 for row in table.rows), len(lines)]
    cells = [(), *(row.cells for row in table.rows)]
    return [_Line("".join(lines[start:end]), row) for start, end, row in zip(starts, starts[1:], cells, strict=False)]


def _located(table: LabelTable, entries: Sequence[Entry]) -> tuple[Path, list[str]]:
    """The folder that the paths start from, and each entry's file. Only a labelled one has to exist."""
    labelled = [entry for entry in entries if entry.label]
    found = dict(zip(labelled, table_listings.located(table, labelled), strict=True))
    blank = [entry for entry in entries if not entry.label]
    # Where one of the rows without a label names no file, a few others still show where the paths start.
    for some in [entries, *([entry] for entry in blank[:_TRIED_ALONE])] if blank else ():
        with contextlib.suppress(UserError):
            found |= dict(zip(some, table_listings.located(table, some), strict=True)) | found
            break
    start = Path(table.file).parent
    for entry, path in found.items():
        if not (written := Path(entry.path.replace("\\", "/") if "\\" not in path else entry.path)).is_absolute():
            start = Path(path).parents[len(written.parts) - 1]
            break
    return start, [found.get(entry) or str(start / entry.path) for entry in entries]
