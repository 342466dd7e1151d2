"""miniImageNet in either of its usual layouts."""

import csv
import io
from pathlib import Path

from cdfsl_jax.data import folders
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import require


def listing(root: Path, split: str) -> Listing:
    """`root/split/class/image`, or the files that `root/split.csv` names in `root/images` or in `root` itself."""
    table = root / f"{split}.csv"
    if (root / split).is_dir():
        return folders.labelled(root / split)
    require(table.exists(), f"miniImageNet needs either the folder {root / split} or the file {table}.")
    images = root / "images" if (root / "images").is_dir() else root
    pairs = sorted((label, name) for name, label in _read_table(table))
    require(pairs, f"{table} lists no images.")
    return Listing(str(table), [str(images / name) for _, name in pairs], [label for label, _ in pairs])


def _read_table(table: Path) -> list[tuple[str, str]]:
    text = table.read_text("utf-8-sig", errors="replace").replace("\0", "").strip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header = [cell.strip().lower() for cell in next(reader, [])]
    require({"filename", "label"} <= set(header), f"{table} must be UTF-8 and start with the line filename,label.")
    pairs = []
    for row in reader:
        cells = dict(zip(header, (cell.strip() for cell in row), strict=False))
        if any(cells.values()):
            name, label = cells.get("filename", ""), cells.get("label", "")
            require(name and label, f"Line {reader.line_num} of {table} lacks a filename or a label.")
            pairs.append((name, label))
    return pairs
