"""The loop that runs every stage of every method."""

import collections
import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from etils import epath

from cdfsl_jax import console, hosts, memory, parallel, workdir
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.data.sources import POOL, SOURCE
from cdfsl_jax.errors import UserError
from cdfsl_jax.features import embedding
from cdfsl_jax.features.readouts import FrozenEncoder, Plain, Turned
from cdfsl_jax.objectives.base import Host, Objective
from cdfsl_jax.training import feed, interrupts, streams, validation
from cdfsl_jax.training.checkpoints import Checkpoints, Snapshot, stage_ends
from cdfsl_jax.training.journal import Journal
from cdfsl_jax.training.shared_stages import Parent, SharedStages
from cdfsl_jax.training.stage import Recipe, Stage
from cdfsl_jax.training.step import Drawn, Inputs, Resident, State, begin, train_step
from cdfsl_jax.training.validation import Validator

_STEPS_IN_FLIGHT = 4  # the host reads a step's metrics this late, so the device never waits for it
_LOG_LINES = 200  # a stage, at most
_STEPS_BETWEEN_VOTES = 20  # on several hosts, which must agree to save or stop
_SAVE_SECONDS, _SAVE_SHARE = 20, 0.03  # save this often, unless saving would take more than this share of the time


class Diverged(UserError):
    """Training met a value that is not finite."""


def train(
    recipe: Recipe,
    start: Callable[[], State],
    data: Mapping[str, ImageSet],
    folder: epath.Path,
    device_gigabytes: float,
    shared: SharedStages | Parent | None = None,
    validator: Validator | None = None,
) -> Snapshot:
    """Runs the stages that the checkpoints in `folder` have not finished."""
    ends = stage_ends(recipe.stages)
    checkpoints = Checkpoints(folder / workdir.CHECKPOINTS, lasting=ends)
    snapshot = checkpoints.latest()
    if snapshot and snapshot.stage < len(recipe.stages):
        console.say(f"Resuming {recipe.stages[snapshot.stage].name} at step {snapshot.step:,}.")
    for number in range(snapshot.stage if snapshot else 0, len(recipe.stages)):
        if shared and (found := shared.find(number)):
            console.say(f"Taking {recipe.stages[number].name} from {shared.folder}.")
            checkpoints.save(ends[number], snapshot := found)
    snapshot = snapshot or Snapshot(start())
    with Journal(folder, snapshot.log) as journal:
        for number, stage in list(enumerate(recipe.stages))[snapshot.stage :]:
            with memory.explained(f"the {stage.name} stage", _what_to_lower(stage)):
                resident = feed.make_resident({name: data[name] for name in stage.splits}, device_gigabytes)
                snapshot = _StageRun(recipe, data, resident, checkpoints, journal, snapshot, validator).finish()
                del resident  # before the next stage places its own
            if shared and hosts.is_first():
                shared.keep(number, snapshot)
    return snapshot


def _what_to_lower(stage: Stage) -> str:
    keys = [f"--config.stages.{stage.name}.objectives.{o.name}.{o.size_field}" for o in stage.objectives]
    return (
        "Run the same command with --config.data.device_gigabytes=0, which keeps the images off the device. If that is "
        f"not enough, lower {' or '.join(keys)} or --config.model.image_size, in a new work directory."
    )


def compiled_step(recipe: Recipe, stage: Stage) -> jax.stages.Wrapped:
    whole: Any = parallel.replicated()
    split: Any = parallel.by_rows()
    shardings = whole, whole, Inputs(whole, whole, whole, (Drawn(whole, whole, split),) * len(stage.samplers))
    return jax.jit(partial(train_step, recipe, stage), in_shardings=shardings, out_shardings=whole, donate_argnums=0)


def opening_state(recipe: Recipe, data: Mapping[str, ImageSet], snapshot: Snapshot) -> State:
    """The state on the devices: as the checkpoint has it within a stage, or made ready for a new one."""
    sizes = len(data[SOURCE].classes) if SOURCE in data else 0, len(data.get(POOL, ()))
    opening = partial(begin, recipe, recipe.stages[snapshot.stage], *sizes)
    state, key = snapshot.state._replace(optimizer=None), streams.key(jax.random.key(recipe.seed), streams.HEADS)
    if not snapshot.step:
        return parallel.replicate(parallel.to_host(jax.jit(opening)(state, key)))
    structure = jax.tree.structure(jax.eval_shape(opening, state, key).optimizer)
    return parallel.replicate(state._replace(optimizer=jax.tree.unflatten(structure, snapshot.state.optimizer)))


class _StageRun:
    """The host's side of one stage: dispatching steps, reading their metrics late, and saving."""

    def __init__(
        self,
        recipe: Recipe,
        data: Mapping[str, ImageSet],
        resident: Resident,
        checkpoints: Checkpoints,
        journal: Journal,
        snapshot: Snapshot,
        validator: Validator | None,
    ) -> None:
        self.recipe, self.data, self.resident = recipe, data, resident
        self.checkpoints, self.journal, self.saved = checkpoints, journal, snapshot
        self.number, self.stage, self.step = snapshot.stage, recipe.stages[snapshot.stage], snapshot.step
        self.began, self.save_at = time.monotonic() - snapshot.seconds, time.monotonic() + _SAVE_SECONDS
        self.state = opening_state(recipe, data, snapshot)
        self.validator, self.best = validator, snapshot.best
        self.checked_steps = validator.spec.steps(self.stage) if validator else set()
        self.in_flight: collections.deque[tuple[int, dict[str, jax.Array]]] = collections.deque()
        self.bar = console.progress_bar(self.stage.name, self.stage.steps, "step", self.step)

    def finish(self) -> Snapshot:
        advance = compiled_step(self.recipe, self.stage)
        with interrupts.deferred() as signals, self.bar, contextlib.closing(self._inputs()) as stream:
            for inputs in stream:
                self.state, metrics = advance(self.state, self.resident, inputs)
                self.step += 1
                self.in_flight.append((self.step, jax.copy_to_host_async(metrics)))
                self._read_metrics(leave=_STEPS_IN_FLIGHT)
                if self.validator and self.step in self.checked_steps:
                    self._check(self.validator)
                stop, due = self._vote(bool(signals))
                if stop or due:
                    self._save()
                if stop:
                    raise interrupts.Interrupted(signals[0] if signals else signal.SIGTERM)
            if any(hosts.on_any_host(bool(signals))):  # it came during the last save
                raise interrupts.Interrupted(signals[0] if signals else signal.SIGTERM)
        return self.saved

    def _inputs(self) -> Generator[Inputs]:
        """Round by round, since a round's pseudo-labels decide what its batches hold."""
        lengths = {objective: length for objective in self.stage.objectives if (length := objective.round_length())}
        while self.step < self.stage.steps:
            labels: dict[str, np.ndarray] = {}
            for objective, length in lengths.items():
                if self.step % length == 0:
                    self._refresh(objective)
                labels |= objective.pseudo_labels(self.state.buffers[objective.name])
            stop = min([self.stage.steps, *((self.step // length + 1) * length for length in lengths.values())])
            steps = feed.steps(self.recipe, self.number, range(self.step, stop), self.data, self.resident, labels)
            with contextlib.closing(steps):
                yield from steps

    def _refresh(self, objective: Objective) -> None:
        self._read_metrics(leave=0)
        frozen, began = FrozenEncoder(self.recipe.model, self.state.encoder), time.monotonic()

        def embed(split: str, most: int | None = None, turns: int = 0) -> np.ndarray:
            return embedding.embed(frozen, Turned(turns) if turns else Plain(), self.data[split].sample(most))

        host = Host(embed, {name: images.labels for name, images in self.data.items()})
        buffer, figures = objective.refresh(parallel.to_host(self.state.buffers[objective.name]), host)
        buffers = {**self.state.buffers, objective.name: parallel.replicate(hosts.from_first_host(buffer))}
        self.state = self.state._replace(buffers=buffers)
        figures["seconds"] = round(time.monotonic() - began, 2)
        self.journal.record(self.stage.name, self.step, {f"round/{name}": value for name, value in figures.items()})
        console.say(f"{objective.name} at step {self.step:,}: {objective.describe_round(figures)}")

    def _check(self, validator: Validator) -> None:
        self._read_metrics(leave=0)
        began, state = time.monotonic(), self._on_host(self.state._replace(optimizer=[]))
        accuracy = validator.accuracy(state)
        self.journal.record(self.stage.name, self.step, {validation.ACCURACY: accuracy})
        console.say(f"{self.stage.name} at step {self.step:,}: {accuracy:.2f}% on the validation classes.")
        if validator.spec.selects:
            best_step = validation.best_steps(self.journal.lines)[self.stage.name]
            self.best = state if best_step == self.step else self.best
            if self.step == self.stage.steps:
                console.say(f"Keeping step {best_step:,} of {self.stage.name}, the best on the validation classes.")
        self.began += time.monotonic() - began  # a check is not training time

    def _on_host(self, state: State) -> State:
        state = parallel.to_host(state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise self._diverged("weights", self.step)
        return state

    def _read_metrics(self, leave: int) -> None:
        while len(self.in_flight) > leave:
            step, arrays = self.in_flight.popleft()
            metrics = {name: float(np.asarray(value)) for name, value in arrays.items()}
            if not math.isfinite(metrics["loss"]):
                raise self._diverged("loss", step)
            self.journal.observe(metrics)
            if step % max(10, self.stage.steps // _LOG_LINES) == 0 or step == self.stage.steps:
                self.journal.close_window(self.stage.name, step)
            self.bar.set_postfix_str(f"loss {metrics['loss']:.3f}", refresh=False)
            self.bar.update()

    def _vote(self, signalled: bool) -> list[bool]:
        """Whether to stop, and whether to save."""
        last = self.step == self.stage.steps
        if jax.process_count() > 1 and self.step % _STEPS_BETWEEN_VOTES and not last:
            return [False, False]
        return hosts.on_any_host(signalled, last or time.monotonic() > self.save_at)

    def _save(self) -> None:
        self._read_metrics(leave=0)
        began, state = time.monotonic(), self._on_host(self.state)
        self.saved = Snapshot(
            state, self.number, self.step, began - self.began, tuple(self.journal.lines), jax.device_count(), self.best
        )
        if self.step == self.stage.steps:
            self.saved = dataclasses.replace(
                self.saved, state=self.best or state._replace(optimizer=[]), stage=self.number + 1, step=0, best=None
            )
        self.checkpoints.save(sum(stage.steps for stage in self.recipe.stages[: self.number]) + self.step, self.saved)
        self.journal.write()
        self.save_at = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - began) / _SAVE_SHARE)

    def _diverged(self, what: str, step: int) -> Diverged:
        return Diverged(
            f"The {what} became non-finite at step {step:,} of {self.stage.name}. Checkpoints from before then are "
            f"intact. Try a lower --config.stages.{self.stage.name}.optimizer.learning_rate in a new work directory."
        )
