"""Measures what needs an accelerator, most valuable first, in slices of under 9 minutes.

    python -m tools.gpu_hour --data DIR            # one slice; it says what is left
    python -m tools.gpu_hour --data DIR --all      # every slice in turn
    python -m tools.gpu_hour --data DIR --tables   # the docs' tables, from the result files

DIR holds miniimagenet/{train,val,test}, art/{unlabelled,test} and quickdraw/{unlabelled,test}.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from cdfsl_jax import files
from cdfsl_jax.errors import UserError, require
from tools.gpu_hour import losses
from tools.gpu_hour.slices import FAILED, Slices, summary
from tools.gpu_hour.steps import LOSSES, Hour

_DESCRIBE = "import json; from cdfsl_jax import runtime; print(json.dumps(runtime.describe()))"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--results", type=Path, metavar="DIR", help="for result files. Default: results/gpu")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="for checkpoints and logs. Default: runs/gpu")
    parser.add_argument("--all", action="store_true", help="run slices until nothing is left")
    parser.add_argument("--tables", action="store_true", help="print the tables, and run nothing")
    parser.add_argument("--only", default="", help="only the steps whose name matches this pattern")
    parser.add_argument("--seconds", type=float, default=520, help="the longest that a slice takes. Default: 520")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, which a CPU can run, in runs/rehearsal")
    options = parser.parse_args()
    options.runs = options.runs or Path("runs/rehearsal" if options.rehearse else "runs/gpu")
    options.results = options.results or (options.runs / "results" if options.rehearse else Path("results/gpu"))
    return options


def describe_machine() -> dict[str, Any]:
    """In a child, so that this process never holds the accelerator."""
    child = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True, check=False)
    require(child.returncode == 0, f"JAX does not start here:\n{child.stderr[-2000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def require_one_machine(hour: Hour) -> None:
    """Figures and checkpoints of different machines, or of a rehearsal, never share a folder."""
    machine = describe_machine() | {"rehearsal": hour.rehearsal}
    require(
        hour.rehearsal or machine["hardware"]["device"] != "cpu",
        "JAX sees no accelerator. Install the cuda13, cuda12 or tpu extra, or try the steps with --rehearse.",
    )
    paths = {"--results": hour.results / "machine.json", "--runs": hour.runs / "machine.json"}
    for option, path in paths.items():
        same = not path.exists() or files.read_json(path) == machine
        require(same, f"{path} describes another machine, size or set of versions. Choose another {option}.")
    for path in paths.values():
        files.write_json(path, machine)


def print_tables(hour: Hour, slices: Slices) -> None:
    require((hour.results / "machine.json").exists(), f"There are no results in {hour.results}.")
    print(json.dumps(files.read_json(hour.results / "machine.json")))
    records = {step.name: slices.record(step) for step in slices.steps}
    compared = {name.removeprefix(LOSSES): record for name, record in records.items() if "differences" in record}
    print(f"\n## Losses against the CPU's\n\n{losses.table(compared)}", end="")
    for heading, command in hour.printing().items():
        table = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
        print(f"\n## {heading}\n\n{table.strip() or 'Not measured.'}")


def say_what_is_left(slices: Slices) -> None:
    for step in slices.steps:
        if "why" in (record := slices.record(step)):
            print(f"{step.name}: {summary(record)}")
    if slices.with_status(FAILED):
        print(f"Logs are in {slices.logs}. To try a step again, delete its file in {slices.records}.")
    left = [step.name for step in slices.left()]
    print(f"Left, {len(left)} of {len(slices.steps)} steps: {', '.join(left)}." if left else "Nothing is left.")


def main() -> int:
    began, options = time.monotonic(), parse()
    hour = Hour(options.data.resolve(), options.results.resolve(), options.runs.resolve(), options.rehearse)
    steps = [step for step in hour.steps() if re.search(options.only, step.name)]
    require(steps, f"No step's name matches {options.only!r}.")
    slices = Slices(steps, hour.results / "steps", hour.runs / "logs", options.seconds)
    if options.tables:
        print_tables(hour, slices)
        return 0
    require(hour.data.is_dir(), f"There is no folder at {options.data}.")
    require(options.seconds > 0, "--seconds must be above 0.")
    require_one_machine(hour)
    slices.run_one(began)
    while options.all and slices.left():
        slices.run_one(time.monotonic())
    say_what_is_left(slices)
    return 1 if slices.with_status(FAILED) else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the commands are stopped too
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes.")
