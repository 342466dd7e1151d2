"""The report: one self-contained HTML page, or its tables alone."""

import base64
import collections
import json
from collections.abc import Sequence
from pathlib import PurePath

import jinja2
import numpy as np

from cdfsl_jax import files
from cdfsl_jax.inference.records import Record, without_paths
from cdfsl_jax.reporting import comparison, pictures, plots, tables


def write(records: Sequence[Record], out: files.PathLike) -> None:
    suffix = PurePath(out).suffix.lower()
    records = _with_distinct_names(records)
    if suffix == ".html":
        return files.write(out, render(records))
    records = _shareable(records)
    chosen = [comparison.accuracies(records)] if suffix == ".csv" else comparison.summary(records)
    return files.write(out, "\n".join(map(tables.FORMATS[suffix], chosen)))


def render(records: Sequence[Record]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "uri": _data_uri,
        "png": pictures.png,
        "pretty": lambda value: json.dumps(value, indent=1, ensure_ascii=False),
    }
    return environment.get_template("page.html").render(
        records=_shareable(records), comparison=comparison, plots=plots, formats=tables.FORMATS, confusions=_confusions
    )


def _data_uri(content: bytes | str, kind: str = "image/png") -> str:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _confusions(record: Record) -> dict[tuple[int, int], list[np.ndarray]]:
    """The mistaken pictures, by true class and guess."""
    grouped = collections.defaultdict(list)
    for pair, picture in zip(record.details["mistakes"].tolist(), record.details["mistaken_images"], strict=True):
        grouped[tuple(pair)].append(picture)
    return grouped


def _shareable(records: Sequence[Record]) -> list[Record]:
    return [record._replace(results=without_paths(record.results, parts=1)) for record in records]


def _with_distinct_names(records: Sequence[Record]) -> list[Record]:
    counts = collections.Counter(record.name for record in records)
    return [r._replace(name=f"{r.name} ({n})") if counts[r.name] > 1 else r for n, r in enumerate(records, 1)]
