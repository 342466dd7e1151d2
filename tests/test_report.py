import csv
import html
import io
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import cdfsl_jax
from cdfsl_jax.inference import records as stored
from cdfsl_jax.reporting import comparison, tables
from tests import support

AWKWARD = "=<script>_$x^&|猫"


@pytest.fixture(scope="module")
def others(data, tmp_path_factory):
    """Untrained runs of two seeds, and one on awkwardly named classes."""
    root = tmp_path_factory.mktemp("others")
    test = support.write_classes(root / "test", [AWKWARD, "b", "c"], 6, seed=5, noise=400)
    changes = {"zero": {}, "one": {"seed": 1}, AWKWARD: {"data.test": test}}
    return [
        cdfsl_jax.train("ssl:folders,small", support.tiny("ssl", data, budget=0, **more), root / name)
        for name, more in changes.items()
    ]


def test_only_runs_on_the_same_episodes_are_paired(trained, others):
    records = [stored.read(run) for run in (trained, *others)]
    ((name, _, against, _, points, interval),) = comparison.paired_differences(records).rows
    differences = 100 * (records[1].details["correct"][0] - records[0].details["correct"][0]) / 6
    assert (name, against) == ("zero", "ssl, centroid")
    assert points == pytest.approx(
        others[0].results["results"][0]["accuracy"] - trained.results["results"][0]["accuracy"]
    )
    assert interval == pytest.approx(1.96 * stats.sem(differences))


def test_spread_over_runs_that_differ_only_in_seed(trained, others):
    ((names, _, _, mean, deviation, *_),) = comparison.seed_spread(
        [stored.read(run) for run in (trained, *others)]
    ).rows
    accuracies = [run.results["results"][0]["accuracy"] for run in others[:2]]
    assert (names, mean, deviation) == (
        "zero, one",
        pytest.approx(np.mean(accuracies)),
        pytest.approx(stats.tstd(accuracies)),
    )


def test_the_confusion_matrix_adds_up_to_the_accuracy(others):
    confusion = stored.read(others[2]).details["confusion"]
    assert 100 * np.trace(confusion) / confusion.sum() == pytest.approx(others[2].results["results"][0]["accuracy"])


def test_the_page_is_self_contained_and_names_stay_text(command, trained, others, tmp_path):
    assert command("report", trained.workdir, *(run.workdir for run in others), "--out", tmp_path / "r.html").code == 0
    for page in (tmp_path / "r.html", Path(others[2], "report.html")):
        text = page.read_text()
        assert "<script" not in text and html.escape(AWKWARD) in text and "Commonest confusions" in text
        assert set(re.findall(r'(?:src|href)="(\w+):?', text)) == {"data"}


def test_tables_keep_names_as_text(others, tmp_path):
    for suffix in tables.FORMATS:
        cdfsl_jax.report(others[2:], tmp_path / f"table{suffix}")
    (_, row) = csv.reader(io.StringIO((tmp_path / "table.csv").read_text()))
    assert (row[0], float(row[4])) == (f"'{AWKWARD}", others[2].results["results"][0]["accuracy"])
    assert (
        r"=\textless{}script\textgreater{}\_\$x\textasciicircum{}\&\textbar{}猫 &"
        in (tmp_path / "table.tex").read_text()
    )
    assert r"| =\<script\>\_\$x^\&\|猫 |" in (tmp_path / "table.md").read_text()


def test_negative_numbers_are_not_taken_for_formulas():
    assert tables.csv_line([-1.5, "-a", "@b", " +c", "d"]) == "-1.5,'-a,'@b,' +c,d\n"
