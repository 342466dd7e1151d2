"""From a config as it is written, with a user's keys, to the values that run.

Some defaults depend on other keys: the input on the pretrained model, the optimiser on the network. They are filled in
here, once. A key that was set always wins over them, and is refused if it can have no effect.
"""

import contextlib
import dataclasses
import fnmatch
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cdfsl_jax import migration, typed
from cdfsl_jax.classifiers import choosing
from cdfsl_jax.config import defaults, plan
from cdfsl_jax.config.flat import Flat, Settings, flatten, nest, require_key
from cdfsl_jax.config.pace import Pace
from cdfsl_jax.data import drawings, sources
from cdfsl_jax.data.sources import POOL, SOURCE, VAL, DataSpec
from cdfsl_jax.errors import UserError, build, require
from cdfsl_jax.evaluation.spec import TASK_KEYS
from cdfsl_jax.features.adapting import AdaptedSpec
from cdfsl_jax.inference import runs
from cdfsl_jax.models import backbones
from cdfsl_jax.training.optimizer import Optimizer

_LATE_KEYS = ("model.network.", "classifiers.", "adapted.")  # which of them exist depends on other keys
_DRAWN_PRESETS = ("demo", "domainnet")  # known without generating or downloading their images
_NEW_HEADS_RATE = 1e-3
_ADAMW_RATE_FOR_SGD = 0.005


def resolve(written: Flat, overrides: Mapping[str, Any]) -> Settings:
    draft = _Draft(written, overrides)
    _resolve_model(draft)
    _resolve_objectives(draft)
    _resolve_optimizers(draft)
    _resolve_for_photographs(draft)
    _resolve_evaluation(draft)
    _resolve_pace(draft)
    return _checked(draft)


def amend(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """A run's settings with these keys changed, and no default applied again."""
    draft = _Draft(flatten(settings), overrides)
    draft.prefer("model.network.", settings["model"]["network"])
    draft.prefer("adapted.", settings["adapted"])
    draft.prefer("eval.", {"flexible": [key for key in draft["eval.flexible"] if f"eval.{key}" not in draft.chosen]})
    _resolve_classifiers(draft)
    return _checked(draft)


def _checked(draft: "_Draft") -> Settings:
    _resolve_validation(draft)
    for key in draft.late:
        require_key(key, draft.values)
    settings = nest(draft.values | {"version": migration.CONFIG_VERSION})
    for prefix, reason in plan.make(settings).idle_keys():
        draft.refuse(prefix, reason)
    return settings


def located(key: str, value: Any) -> Any:
    """A path made absolute, so that a run can be resumed and evaluated from any directory."""
    if not any(fnmatch.fnmatch(key, pattern) for pattern in defaults.PATH_KEYS) or not value:
        return value
    path = Path(value).expanduser()
    elsewhere = value.startswith("tfds:") or (key == "model.pretrained" and not path.exists())
    return value if elsewhere else str(path.resolve())


class _Draft:
    """The values so far, and which of them someone chose."""

    def __init__(self, written: Flat, overrides: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in written.items() if not key.startswith(defaults.AS_GIVEN)}
        self.chosen = {
            key for key, value in self.values.items() if written.get(defaults.AS_GIVEN + key, value) != value
        }
        self.late = {key: self.values.pop(key) for key in written if key.startswith(_LATE_KEYS)}
        shorthands = {key: self.values.pop(key) for key in defaults.SHORTHANDS if key in self.values}
        self.untouched = dict(self.values)
        for key, value in {**shorthands, **overrides}.items():
            for full_key in () if key in defaults.SHORTHANDS and value == "" else self._spelt_out(key):
                self._choose(full_key, value)
        self.values = {key: located(key, value) for key, value in self.values.items()}

    def _spelt_out(self, key: str) -> list[str]:
        pattern = defaults.SHORTHANDS.get(key, key)
        found = fnmatch.filter(self.values, pattern) if "*" in pattern and pattern != key else [pattern]
        require(found, f"{key} can have no effect: the {self['name']} config has no {pattern}.")
        return found

    def _choose(self, key: str, value: Any) -> None:
        if key.startswith(_LATE_KEYS):
            self.late[key] = value
        else:
            require_key(key, self.values)
            self.values[key] = typed.like(self.values[key], value, key)
        self.chosen.add(key)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def section(self, name: str) -> Settings:
        return nest(self.values)[name]

    def prefer(self, prefix: str, values: Mapping[str, Any]) -> None:
        """New defaults for the keys under `prefix`."""
        for key, value in flatten(values, prefix).items():
            if key in self.late:
                self.values[key] = typed.like(value, self.late[key], key, signed=True)
            elif key not in self.chosen:
                self.values[key] = value

    def insist(self, prefix: str, values: Mapping[str, Any], reason: str) -> None:
        self.prefer(prefix, values)
        for key, value in flatten(values, prefix).items():
            require(self[key] == value, f"{key} must be {typed.text(value)} here: {reason}.")

    def refuse(self, prefix: str, reason: str) -> None:
        """Any key from `prefix` on that was set to something other than what the file has."""
        for key in sorted(self.chosen):
            idle = f"{key}.".startswith(f"{prefix}.") and self.values.get(key) != self.untouched.get(key)
            require(not idle, f"{key} can have no effect: {reason}.")

    def drop(self, prefix: str, reason: str | None = None) -> None:
        if reason:
            self.refuse(prefix, reason)
        self.values = {key: value for key, value in self.values.items() if not f"{key}.".startswith(f"{prefix}.")}


def _resolve_model(draft: _Draft) -> None:
    draft.values["model.revision"] = ""
    if "model.zoom" in draft.chosen and draft["model.zoom"] > 1:
        draft.prefer("model.", {"framing": "centre"})
    if draft["model.pretrained"]:
        _inherit_model(draft)
    else:
        draft.drop("model.pretrained_max_size", "there is no model.pretrained")
        network, prefix = backbones.architecture(draft["model.backbone"]), "model.network."
        draft.prefer(prefix, vars(network))
        sized = build(type(network), draft.section("model")["network"], "model.network")
        draft.prefer(prefix, vars(sized.for_images(draft["model.image_size"])))
        draft.insist(prefix, {"family": network.family}, "model.backbone chooses it")
    if draft["model.framing"] != "centre":
        draft.refuse("model.zoom", "the whole picture is seen unless model.framing is centre")
        draft.values["model.zoom"] = 1.0


def _inherit_model(draft: _Draft) -> None:
    model, origin = runs.describe(draft["model.pretrained"])
    draft.values |= {"model.pretrained": origin.name, "model.revision": origin.revision}
    inherited = model.as_values()
    fixed = {name: inherited.pop(name) for name in ("backbone", "width", "network")}
    draft.insist("model.", fixed, "model.pretrained sets the network")
    del inherited["precision"], inherited["framing"]  # these belong to the device and to the data
    draft.prefer("model.", inherited | {"image_size": min(model.image_size, draft["model.pretrained_max_size"])})
    overruled = "model.image_size" in draft.chosen and draft["model.image_size"] > draft["model.pretrained_max_size"]
    draft.drop("model.pretrained_max_size", "model.image_size is set" if overruled else None)


def _resolve_objectives(draft: _Draft) -> None:
    """Leaves out those whose work comes ready-made, and what needs a source that a pretrained encoder does without."""
    stages = list(plan.stages(nest(draft.values), keep_idle=True))
    supplied = {name: o.name for stage in stages for o in stage.objectives for name in o.supplies}
    sourceless = draft["model.pretrained"] and not build(DataSpec, draft.section("data"), "data").has(SOURCE)
    for stage in stages:
        for objective in stage.objectives:
            prefix = f"stages.{stage.name}.objectives.{objective.name}"
            remainder = objective.without_source() if sourceless else objective
            if objective.name in supplied:
                draft.drop(prefix, f"{supplied[objective.name]} is given those weights")
            elif remainder is None:
                draft.drop(prefix, f"{objective.name} needs data.source")
            else:
                changed = {name: value for name, value in vars(remainder).items() if value != vars(objective)[name]}
                draft.insist(f"{prefix}.", changed, "there is no data.source")
        if "objectives" not in draft.section("stages")[stage.name]:
            draft.drop(f"stages.{stage.name}", "none of that stage's objectives is left")
    require(
        draft.section("stages") or not stages or not draft["budget"],
        f"Every objective of the {draft['name']} config needs --config.data.source=DIR.",
    )


def _resolve_optimizers(draft: _Draft) -> None:
    network = backbones.ModelSpec.from_values(draft.section("model")).network
    for prefix, optimizer in _encoder_optimizers(draft):
        if draft["model.pretrained"]:
            _prefer_fine_tuning(draft, prefix)
        elif not network.has_batch_norm and optimizer.name == "sgd" and f"{prefix}optimizer.name" not in draft.chosen:
            rate = _ADAMW_RATE_FOR_SGD * optimizer.learning_rate  # SGD barely trains a transformer
            draft.prefer(f"{prefix}optimizer.", {"name": "adamw", "learning_rate": rate, "weight_decay": 0.05})
    draft.drop("model.pretrained_rate", None if draft["model.pretrained"] else "there is no model.pretrained")


def _encoder_optimizers(draft: _Draft) -> Iterator[tuple[str, Optimizer]]:
    for stage in plan.stages(nest(draft.values), keep_idle=True):
        if stage.images_a_step:
            yield f"stages.{stage.name}.", stage.optimizer


def _prefer_fine_tuning(draft: _Draft, prefix: str) -> None:
    """Rates meant for random weights would wipe out pretrained ones, and so would small batches' statistics."""
    as_written = {key: draft.untouched[f"{prefix}optimizer.{key}"] for key in vars(Optimizer())}
    meant_for_it = draft.untouched["model.pretrained"]  # a file that names the model has chosen its stages for it
    if not meant_for_it or draft.untouched[f"{prefix}batch_norm"] == "joint":
        draft.prefer(prefix, {"batch_norm": "frozen"})
    if not meant_for_it or as_written == vars(Optimizer()):
        gentle = Optimizer("adamw", draft["model.pretrained_rate"], weight_decay=0.0)
        draft.prefer(f"{prefix}optimizer.", dataclasses.asdict(gentle))
        rate = draft[f"{prefix}optimizer.learning_rate"]
        draft.prefer(f"{prefix}optimizer.", {"head_rate": _NEW_HEADS_RATE / (rate or 1)})


def _resolve_for_photographs(draft: _Draft) -> None:
    settings = nest(draft.values)
    if defaults.FOR_PHOTOGRAPHS not in settings:
        return
    data, reason = build(DataSpec, settings["data"], "data"), None
    if data.unlabelled or data.preset not in _DRAWN_PRESETS:
        with contextlib.suppress(UserError):  # reported when the data is loaded. A stored table needs no images
            if (pool := sources.find(data, POOL)) and drawings.all_photographs(pool, data.reading()):
                others = flatten(settings[defaults.FOR_PHOTOGRAPHS])
                draft.prefer("", {key: value for key, value in others.items() if _still_applies(draft, key)})
            else:
                reason = "there is no pool of photographs"
    draft.drop(defaults.FOR_PHOTOGRAPHS, reason)


def _still_applies(draft: _Draft, key: str) -> bool:
    if key.endswith(".symmetries") and not draft["augment.strong.flip"]:  # they mirror too
        return False
    return key in draft.values or not key.startswith("stages.")  # a file may have removed the stage or objective


def _resolve_pace(draft: _Draft) -> None:
    settings = nest(draft.values)
    if "pace" in settings:
        pace, model = build(Pace, settings["pace"], "pace"), backbones.ModelSpec.from_values(settings["model"])
        if pool := sources.find(build(DataSpec, settings["data"], "data"), POOL):
            for stage in plan.stages(settings):
                draft.prefer(f"stages.{stage.name}.", {"steps": pace.steps(model, stage, len(pool.names))})
    draft.drop("pace")


def _resolve_evaluation(draft: _Draft) -> None:
    if "eval.classifiers" not in draft.chosen:  # the papers' centroid is for their tables; it is blind to a mirror
        draft.prefer("eval.", {"predicting": "cued"})
    _resolve_classifiers(draft)
    draft.prefer("eval.", {"flexible": [key for key in TASK_KEYS if f"eval.{key}" not in draft.chosen]})
    views = [view for stage in plan.stages(nest(draft.values), keep_idle=True) for view in stage.views]
    flips = any(draft.values.get(f"augment.{view.augmentation}.flip") for view in views)
    draft.prefer("adapted.", vars(AdaptedSpec(mirrored=flips)))


def _resolve_classifiers(draft: _Draft) -> None:
    names = draft.values["eval.classifiers"] = [choosing.name_in(text) for text in draft["eval.classifiers"]]
    names = [*names, *filter(None, [draft["eval.predicting"]])]
    for name in [*names, *(key.split(".")[1] for key in draft.late if key.startswith("classifiers."))]:
        draft.prefer(f"classifiers.{name}.", choosing.named(name).settings)


def _resolve_validation(draft: _Draft) -> None:
    if not build(DataSpec, draft.section("data"), "data").has(VAL):
        none = {"validation.checks": 0, "validation.keep": "last"}
        draft.chosen -= {key for key, value in none.items() if draft[key] == value}
        draft.refuse("validation", "there is no data.val")
        draft.values |= none
