"""Reruns a table of the papers, and prints our figures beside theirs.

    python -m tools.tables cross-domain --presets domainnet --target clipart --target painting --target sketch
    python -m tools.tables stylemix --presets miniimagenet --config.data.root=DIR
    python -m tools.tables ablation --presets folders,small --config.data.source=DIR --target DIR1 --target DIR2

Stages that rows share are trained once, and rows that have a result file are skipped, so the same command resumes.
"""

import argparse
import itertools
import re
import sys
from pathlib import Path

import numpy as np

import cdfsl_jax
from cdfsl_jax import files, runtime
from cdfsl_jax.config import loading, resuming
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.inference.records import without_paths
from cdfsl_jax.reporting import tables
from tools import figure3
from tools.table_rows import FIGURE_3, TABLES, Row

ADAPTED = "adapted-logistic"


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("table", choices=[*TABLES, "figure-3"])
    parser.add_argument("--presets", default="demo")
    parser.add_argument("--target", action="append", help="a DomainNet domain, or a folder with unlabelled/ and test/")
    parser.add_argument("--seeds", type=int, default=1, help="run seeds 0 to this - 1, and show their spread")
    parser.add_argument("--only", default="", help="train only the runs whose name matches this pattern")
    parser.add_argument("--runs", type=Path, default=Path("runs/tables"), help="where work directories go")
    parser.add_argument("--results", type=Path, help="where result files go. Default: beside the work directories")
    options, rest = parser.parse_known_args()
    for argument in rest:
        require(re.match(r"--config\.[^=]+=", argument), f"Expected --config.KEY=VALUE, not {argument}.")
    options.overrides = dict(argument.removeprefix("--config.").split("=", 1) for argument in rest)
    options.targets, options.results = options.target or [""], options.results or options.runs
    return options


def target_overrides(options, row, target):
    pool = options.targets[options.targets.index(target) - 1] if row.wrong_pool else target
    if "domainnet" not in options.presets:
        return {"data.unlabelled": f"{pool}/unlabelled", "data.test": f"{target}/test"} if target else {}
    return {"data.target": target} if target else {}


def has_other_pool(options):
    return len(options.targets) > 1 and "domainnet" not in options.presets


def describe(options, row: Row, target, seed):
    """The run's name, config and overrides. Rows that differ in label alone are one run."""
    config = f"{row.config}:{options.presets}"
    overrides = row.overrides | options.overrides | target_overrides(options, row, target) | {"seed": seed}
    own = loading.load(config, overrides)["eval"]["classifiers"][0]
    plain = ["centroid"] if own.startswith("adapted-") else [own, "centroid"]
    overrides["eval.classifiers"] = list(dict.fromkeys([*plain, ADAPTED]))
    digest = files.digest(without_paths(resuming.decisive(loading.load(config, overrides)), parts=2))[:6]
    return "-".join(filter(None, (row.config, Path(target).name, f"seed{seed}", digest))), config, overrides


def train(options, name, config, overrides):
    return cdfsl_jax.train(config, overrides, options.runs / name, options.runs / "stages")


def results_of(options, row, target, seed):
    name, config, overrides = describe(options, row, target, seed)
    file = options.results / f"{name}.json"
    if not file.exists() and re.search(options.only, name) and (has_other_pool(options) or not row.wrong_pool):
        print(f"== {row.label}: {name}", file=sys.stderr)
        files.write_json(file, without_paths(train(options, name, config, overrides).results, parts=2))
    return files.read_json(file) if file.exists() else None


def cell(runs, adapted):
    """1-shot / 5-shot, by the papers' classifier (or the method's own head) or by the adapted one."""
    figures = []
    for shot in runs[0]["config"]["eval"]["shots"]:
        found = [
            next(r for r in run["results"] if r["shot"] == shot and (r["classifier"] == ADAPTED) == adapted)
            for run in runs
        ]
        accuracies = [result["accuracy"] for result in found]
        spread = f"(sd {np.std(accuracies, ddof=1):.1f})" if len(runs) > 1 else f"± {found[0]['ci95']:.1f}"
        figures.append(f"{np.mean(accuracies):.1f} {spread}")
    return " / ".join(figures)


def line(options, row):
    cells, known = [], []
    for target in options.targets:
        runs = [results_of(options, row, target, seed) for seed in range(options.seeds)]
        cells += [cell(runs, adapted) if all(runs) else "not measured" for adapted in (False, True)]
        known += filter(None, runs)
    cost = (
        [f"{known[0]['images_encoded'] // 1000}k", round(max(run["time"]["training_seconds"] for run in known))]
        if known
        else ["", ""]
    )
    return [row.label, *cells, *cost, row.theirs]


def main():
    options = parse()
    runtime.keep_freed_memory()
    if options.table == "figure-3":
        run = train(options, *describe(options, FIGURE_3, options.targets[0], seed=0))
        files.write(options.results / "figure-3.png", figure3.draw(cdfsl_jax.load(run)))
        return print(options.results / "figure-3.png")
    columns = [f"{Path(t).name}, {c}".lstrip(", ") for t, c in itertools.product(options.targets, ("plain", "adapted"))]
    header = ["training", *columns, "images", "seconds", "the papers' figure"]
    return print(
        tables.to_markdown(tables.Table("", header, [line(options, row) for row in TABLES[options.table]])), end=""
    )


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
