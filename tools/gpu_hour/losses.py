"""A few steps of a config on the accelerator, against the same steps on the CPU."""

import json
from collections.abc import Mapping
from pathlib import Path

from cdfsl_jax import workdir
from cdfsl_jax.reporting import tables
from tools.gpu_hour.slices import DONE, FAILED, Record

REFERENCE = "cpu"
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}  # of a loss's difference from the CPU's, as a share of the CPU's
# Rounding can move images between clusters, and a stage with other pseudo-labels has another loss.
_WITH_OTHER_CLUSTERS = 0.25


def logged(folder: Path) -> dict[str, list[float]]:
    """Each stage's losses, as the run's log has them."""
    losses: dict[str, list[float]] = {}
    for line in _lines(folder):
        if "loss" in line:
            losses.setdefault(line["stage"], []).append(line["loss"])
    return losses


def compare(folder: Path) -> Record:
    """`folder` holds a work directory for the reference, and one for each precision."""
    losses = {side: logged(folder / side) for side in (REFERENCE, *TOLERANCES)}
    record: Record = {"status": DONE, "losses": losses, "differences": {}, "tolerances": {}}
    for precision, tolerance in TOLERANCES.items():
        gaps = record["differences"][precision] = {}
        limits = record["tolerances"][precision] = {}
        for stage, reference in losses[REFERENCE].items():
            pairs = zip(losses[precision][stage], reference, strict=True)
            gaps[stage] = max(abs(found - wanted) / abs(wanted) for found, wanted in pairs)
            same_clusters = _clusters(folder / precision, stage) == _clusters(folder / REFERENCE, stage)
            limits[stage] = tolerance if same_clusters else _WITH_OTHER_CLUSTERS
            if gaps[stage] > limits[stage]:
                record |= {"status": FAILED, "why": f"the loss of {stage} in {precision} is not the CPU's"}
    return record


def _lines(folder: Path) -> list[Record]:
    return [json.loads(line) for line in (folder / workdir.METRICS).read_text().splitlines()]


def _clusters(folder: Path, stage: str) -> list[list[int]]:
    rounds = [line for line in _lines(folder) if line["stage"] == stage and "round/clusters" in line]
    return [[line.get(f"round/{name}") for name in ("clusters", "outliers", "largest")] for line in rounds]


def table(records: Mapping[str, Record]) -> str:
    header = ["config", "last loss on the CPU", *(f"largest difference, {name}" for name in TOLERANCES), "agrees"]
    rows = [
        [
            name,
            f"{[*record['losses'][REFERENCE].values()][-1][-1]:.4f}",
            *(f"{100 * max(record['differences'][precision].values()):.4f}%" for precision in TOLERANCES),
            "yes" if record["status"] == DONE else "no",
        ]
        for name, record in records.items()
    ]
    return tables.to_markdown(tables.Table("", header, rows))
