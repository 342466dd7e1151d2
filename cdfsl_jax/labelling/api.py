"""`suggest` and `label`, as Python functions."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from cdfsl_jax import console, files, runtime
from cdfsl_jax.data import folders, label_tables, sources
from cdfsl_jax.errors import require
from cdfsl_jax.files import PathLike
from cdfsl_jax.inference import given, runs
from cdfsl_jax.inference.fitted import MAX_SUPPORT
from cdfsl_jax.inference.given import Images
from cdfsl_jax.inference.runs import Run
from cdfsl_jax.inference.streaming import OnBroken, refuse
from cdfsl_jax.labelling import sheet
from cdfsl_jax.labelling.collection import Collection, with_writable_names
from cdfsl_jax.labelling.sheet import Sheet
from cdfsl_jax.labelling.workspace import Workspace
from cdfsl_jax.reporting import tables

if TYPE_CHECKING:
    from werkzeug.serving import BaseWSGIServer

COUNT = 25


def suggest(
    run: Run,
    images: Images,
    count: int = COUNT,
    labels: PathLike | None = None,
    *,
    on_broken: OnBroken = refuse,
) -> list[str]:
    """The paths of the images to label next. `labels` is a table of the labels so far, or their class folders."""
    require(1 <= count <= MAX_SUPPORT, f"count must be between 1 and {MAX_SUPPORT:,}, not {count}.")
    listing = with_writable_names(given.listing(images), on_broken)
    known, declined, start = _labels_so_far(labels)
    runtime.cache_compilations()
    collection = Collection(runs.load(run), listing, on_broken)
    places = collection.suggestions(count, collection.placed(known), collection.places(declined))
    names = [collection.listing.names[place] for place in places]
    if start.resolve() == Path.cwd():
        return names
    # All of a table's relative paths start from one folder, and these are meant to join that table.
    return [str(Path(name).absolute()) if Path(name).is_file() else name for name in names]


def _labels_so_far(labels: PathLike | None) -> tuple[dict[str, str], list[str], Path]:
    """The labels, the images that the user declined to label, and the folder that their paths start from."""
    if labels is None:
        return {}, [], Path()
    if sources.is_table(labels):
        table = Sheet(labels)
        return table.labels, table.declined(), table.start
    examples = folders.labelled(labels)
    return dict(zip(sheet.identities(examples.names), examples.labels or [], strict=True)), [], Path()


def label(
    run: Run, folder: PathLike, labels: PathLike, port: int | None = None, *, on_broken: OnBroken = refuse
) -> None:
    """Prints the address of a local page that labels the folder's images into `labels`, and serves it until Ctrl+C."""
    with page(run, folder, labels, port, on_broken) as (server, address):
        console.say(f"Open this address. Every change is saved in {os.fspath(labels)}, and Ctrl+C stops the page.")
        print(address, flush=True)
        server.serve_forever()  # it returns at Ctrl+C


@contextlib.contextmanager
def page(
    run: Run, folder: PathLike, labels: PathLike, port: int | None = None, on_broken: OnBroken = refuse
) -> Iterator[tuple["BaseWSGIServer", str]]:
    """The page's server, ready to run, and its address. All input is checked before the images are read."""
    from cdfsl_jax.labelling import server  # only the page needs Flask

    file = Path(labels)
    require(not files.is_remote(labels), f"{labels} must be a file on this machine.")
    require(sources.is_table(file), f"{labels} is to be a table, ending in {' or '.join(label_tables.SUFFIXES)}.")
    listing = with_writable_names(folders.unlabelled(folder), on_broken)
    with server.listen(port) as listener:
        runtime.cache_compilations()
        encoder = runs.load(run)
        classifier = encoder.classifier()
        require(not classifier.evaluation_only, f"This run's classifier, {classifier.name}, is for evaluation only.")
        if not file.exists() or not file.stat().st_size:
            header = tables.csv_line(sheet.HEADER)
            files.write(file, header.replace(",", "\t") if file.suffix.lower() in (".tsv", ".tab") else header)
        table = Sheet(file)
        sheet.require_writable(file)
        images = Collection(encoder, listing, on_broken)
        if (reading := images.encoder.reading) != encoder.reading:
            low, high = reading.integer_range or reading.float_range
            console.say(f"For predict to read these deep images as the page does, give it --range={low:g},{high:g}.")
        with (
            threadpool_limits(1, "blas"),  # or a label would queue for the threads that the next suggestions are using
            Workspace(images, table) as work,
            server.serving_page(work, listener) as ready,
        ):
            yield ready
