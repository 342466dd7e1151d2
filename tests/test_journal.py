"""The log, as a TensorBoard that is already running sees it."""

import errno
import json
import statistics
import threading

import pytest
from etils import epath
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboardX.event_file_writer import EventsWriter

from cdfsl_jax import UserError, files
from cdfsl_jax.inference import records
from cdfsl_jax.training.journal import Journal
from cdfsl_jax.training.optimizer import Optimizer


def log(journal, stage, *steps):
    for step in steps:
        journal._writing.result()
        journal.record(stage, step, {"loss": 1 / step})
        journal.write()
    journal._writing.result()


def test_a_reader_that_keeps_the_event_file_open_gets_later_steps(tmp_path):
    with Journal(epath.Path(tmp_path)) as journal:
        log(journal, "pretrain", 10)
        (path,) = tmp_path.glob("tensorboard/*")
        with path.open("rb") as reader:
            assert b"pretrain/loss" in reader.read()
            log(journal, "episodic", 10)
            assert b"episodic/loss" in reader.read()


def test_a_resumed_run_shows_no_step_twice_and_keeps_earlier_stages(tmp_path):
    def steps(board, stage):
        return [event.step for event in board.Reload().Tensors(f"{stage}/loss")]

    running = EventAccumulator(str(tmp_path / "tensorboard"))
    with Journal(epath.Path(tmp_path)) as journal:
        log(journal, "pretrain", 10, 20, 30)
        log(journal, "episodic", 10)
        checkpoint = tuple(journal.lines)
        log(journal, "episodic", 20, 30)
        assert steps(running, "episodic") == [10, 20, 30]
    with Journal(epath.Path(tmp_path), checkpoint) as journal:
        log(journal, "episodic", 20)
    for board in (running, EventAccumulator(str(tmp_path / "tensorboard"))):
        assert (steps(board, "pretrain"), steps(board, "episodic")) == ([10, 20, 30], [10, 20])


def test_a_slow_write_holds_up_no_step_and_loses_no_line(tmp_path, monkeypatch):
    write, stepped, waits = files.write, threading.Event(), []

    def slowly(*arguments):
        waits.append(stepped.wait(5))
        write(*arguments)

    monkeypatch.setattr(files, "write", slowly)
    with Journal(epath.Path(tmp_path)) as journal:
        journal._writing.result()
        for step in range(50):
            journal.record("pretrain", step, {"loss": 1.0})
            journal.write()
        stepped.set()
    assert waits == [True, True]
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [*range(50)]


def test_a_failed_write_is_reported(tmp_path, monkeypatch):
    def fill(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(EventsWriter, "flush", fill)
    with pytest.raises(UserError, match="tensorboard: No space left"), Journal(epath.Path(tmp_path)) as journal:
        journal.record("pretrain", 10, {"loss": 1.0})


def test_each_step_takes_its_rate_from_the_schedule(trained):
    stage = trained.results["config"]["stages"]["pretrain"]
    rates = [Optimizer(**stage["optimizer"]).rate((step + 0.5) / stage["steps"]) for step in range(stage["steps"])]
    first = records.read(trained).log[0]
    assert first["learning_rate"] == pytest.approx(statistics.mean(rates[: first["step"]]), rel=1e-4)
