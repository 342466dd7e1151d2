"""`suggest` and `label`, for the command line."""

import sys

from cdfsl_jax import console
from cdfsl_jax.data import folders
from cdfsl_jax.data.listing import counted
from cdfsl_jax.files import PathLike
from cdfsl_jax.inference.runs import Run
from cdfsl_jax.inference.streaming import OnBroken
from cdfsl_jax.labelling import api, sheet
from cdfsl_jax.reporting import tables


def suggest(run: Run, folder: PathLike, count: int | None, labels: PathLike | None, on_broken: OnBroken) -> None:
    count = api.COUNT if count is None else count
    paths = api.suggest(run, folders.unlabelled(folder), count, labels, on_broken=on_broken)
    sys.stdout.writelines(map(tables.csv_line, [sheet.HEADER, *((sheet.cell(path), "") for path in paths)]))
    sys.stdout.flush()
    if len(paths) < count:
        console.say(f"That is {counted(len(paths), 'image')}, not {count:,}: any others are labelled, or are copies.")


def label(run: Run, folder: PathLike, labels: PathLike, port: int | None, on_broken: OnBroken) -> None:
    api.label(run, folder, labels, port, on_broken=on_broken)
