import re
import sys
from pathlib import Path

import numpy as np

from cdfsl_jax.config import loading, plan
from cdfsl_jax.data import demo, domainnet, folders
from tests import support
from tools import domainnet_split, tables
from tools.table_rows import TABLES


def test_every_row_of_every_table_is_a_valid_config():
    for row in (row for rows in TABLES.values() for row in rows):
        settings = loading.load(f"{row.config}:domainnet", row.overrides)
        assert bool(plan.make(settings).recipe.stages) == (settings["budget"] > 0)


def test_a_table_shares_stages_skips_finished_runs_and_shows_the_papers_figures(data, tmp_path, monkeypatch, capsys):
    def run(table, *more):
        overrides = {
            key: value
            for key, value in support.tiny("backbone", data).items()
            if key not in ("data.test", "data.unlabelled")
        }
        flags = [f"--config.{key}={value}" for key, value in overrides.items()]
        monkeypatch.setattr(
            sys,
            "argv",
            ["tables", table, "--presets=folders,small", f"--target={data}", f"--runs={tmp_path}", *flags, *more],
        )
        tables.main()
        return capsys.readouterr()

    monkeypatch.setattr(tables.runtime, "keep_freed_memory", lambda: None)
    first = run("ablation", "--only=^backbone")
    source_only, _, rotation = first.out.splitlines()[2:5]
    assert "±" in source_only and source_only.endswith("| 59.31 |") and "not measured" in rotation
    assert str(data.parent) not in next(tmp_path.glob("backbone*.json")).read_text()
    again = run("ablation", "--only=^backbone")
    assert (again.out, again.err) == (first.out, "")
    assert "Taking pretrain" in run("figure-3", "--config.stages.episodic.steps=0").err
    assert (tmp_path / "figure-3.png").read_bytes().startswith(b"\x89PNG")


def test_the_split_tool_never_tests_on_a_class_that_is_short_in_a_target(tmp_path):
    classes = [f"class{number}" for number in range(120)]
    for offset, domain in enumerate(("real", *domainnet.TARGETS)):
        lines = [
            f"{domain}/{name}/{n}.jpg 0" for i, name in enumerate(classes) for n in range(9 if i % 8 == offset else 100)
        ]
        for name in domainnet.list_names(domain):
            (tmp_path / name).write_text("\n".join(lines))
    split = domainnet_split.draw(tmp_path)
    assert sorted(np.concatenate(list(split.values()))) == sorted(classes)
    assert len(split["test"]) == 20 and not {classes.index(name) % 8 for name in split["test"]} & {1, 2, 3}
    assert split == domainnet_split.draw(tmp_path) != domainnet_split.draw(tmp_path, seed=1)


def test_the_demo_says_what_it_is_has_disjoint_classes_and_learns(command, tmp_path):
    def accuracy(budget):
        finished = command(
            "train",
            "backbone",
            f"--config.budget={budget}",
            "--config.eval.episodes=300",
            "--config.eval.shots=5",
            f"--workdir={tmp_path}/{budget}",
        )
        assert "demo" in finished.err.splitlines()[0] and ":folders" in finished.err.splitlines()[0]
        return float(finished.out.split()[-3])

    assert accuracy(0) + 10 < accuracy(0.4) < 99
    classes = [name for split in demo.folder().iterdir() for name in folders.labelled(split).class_sizes]
    assert len(classes) == len(set(classes))


def test_the_manuals_command_finds_every_stored_result(monkeypatch, capsys):
    """Result files are named from their settings. If this fails, rename them, or measure them again."""
    root = Path(__file__).parents[1]
    command = re.search(r"python -m tools\.tables TABLE(.*?)```", (root / "docs/results.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(root)
    monkeypatch.setattr(tables.runtime, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(
        sys, "argv", ["tables", "headline", "--seeds=3", "--only=^$", *command.replace("\\", "").split()]
    )
    tables.main()
    rows = [line.rsplit("|", 2)[0] for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 3 and all(row in (root / "docs/results.md").read_text() for row in rows)
