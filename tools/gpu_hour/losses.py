"""A few steps of a config on the accelerator, against the same steps on the CPU."""

import json
from collections.abc import Mapping
from pathlib import Path

from cdfsl_jax import workdir
from cdfsl_jax.reporting import tables
from tools.gpu_hour.slices import DONE, FAILED, Record

REFERENCE = "cpu"
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}  # of a loss's difference from the CPU's, as a share of the CPU's


def logged(folder: Path) -> dict[str, list[float]]:
    """Each stage's losses, as the run's log has them."""
    losses: dict[str, list[float]] = {}
    for line in map(json.loads, (folder / workdir.METRICS).read_text().splitlines()):
        if "loss" in line:
            losses.setdefault(line["stage"], []).append(line["loss"])
    return losses


def compare(folder: Path) -> Record:
    """`folder` holds a work directory for the reference, and one for each precision."""
    losses = {side: logged(folder / side) for side in (REFERENCE, *TOLERANCES)}
    gaps = {
        precision: max(
            abs(found - wanted) / abs(wanted)
            for stage, reference in losses[REFERENCE].items()
            for found, wanted in zip(losses[precision][stage], reference, strict=True)
        )
        for precision in TOLERANCES
    }
    record: Record = {"status": DONE, "losses": losses, "differences": gaps, "tolerances": TOLERANCES}
    if beyond := [precision for precision, gap in gaps.items() if gap > TOLERANCES[precision]]:
        record |= {"status": FAILED, "why": f"the loss in {' and '.join(beyond)} is not the CPU's"}
    return record


def table(records: Mapping[str, Record]) -> str:
    header = ["config", "last loss on the CPU", *(f"largest difference, {name}" for name in TOLERANCES), "agrees"]
    rows = [
        [
            name,
            f"{[*record['losses'][REFERENCE].values()][-1][-1]:.4f}",
            *(f"{100 * record['differences'][precision]:.4f}%" for precision in TOLERANCES),
            "yes" if record["status"] == DONE else "no",
        ]
        for name, record in records.items()
    ]
    return tables.to_markdown(tables.Table("", header, rows))
