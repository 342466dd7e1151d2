"""From settings to the typed, checked objects that the rest of the code takes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from cdfsl_jax.config.loading import Settings
from cdfsl_jax.data.augment import Augmentation
from cdfsl_jax.data.sources import POOL, SOURCE, DataSpec
from cdfsl_jax.errors import build, require, require_known
from cdfsl_jax.evaluation import classifiers
from cdfsl_jax.evaluation.protocol import Protocol
from cdfsl_jax.models.backbones import ModelSpec
from cdfsl_jax.objectives import Attention, Decoder, Objective
from cdfsl_jax.training.optimizer import Optimizer
from cdfsl_jax.training.stage import Schedule, Stage

_NEW_HEADS_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Plan:
    data: DataSpec
    schedule: Schedule
    protocol: Protocol


def make(settings: Settings, pretrained: ModelSpec | None = None) -> Plan:
    """`pretrained` describes the encoder that `model.pretrained` names."""
    data, protocol = build(DataSpec, settings["data"], "data"), build(Protocol, settings["eval"], "eval")
    protocol.tasks(settings["seed"])
    stylizer = settings["stylizer"]
    require(bool(stylizer["vgg"]) == bool(stylizer["decoder"]), "Give stylizer.vgg and stylizer.decoder together.")
    stages = list(_stages(settings))
    _require_complete(stages, protocol, data, pretrained is not None)
    if stylizer["vgg"]:
        trains_decoder = [stage for stage in stages if all(isinstance(o, Decoder) for o in stage.objectives)]
        require(trains_decoder, f"The {settings['name']} config does not stylize, so it has no use for stylizer.vgg.")
        stages = [stage for stage in stages if stage not in trains_decoder]
    if pretrained:
        stages = list(_fine_tuning(stages, settings["model"]["pretrained_rate"], _has(data, SOURCE)))
    stages = [stage for stage in stages if stage.steps]
    _require_needs(stages, {Decoder.name} if stylizer["vgg"] else set())
    augmentations = {
        name: build(Augmentation, values, f"augment.{name}") for name, values in settings["augment"].items()
    }
    for view in (view for stage in stages for view in stage.views):
        require_known("augmentation", view.augmentation, augmentations)
    return Plan(
        data, Schedule(_model(settings["model"], pretrained), augmentations, tuple(stages), settings["seed"]), protocol
    )


def _has(data: DataSpec, split: str) -> bool:
    return data.preset != "folders" or bool(getattr(data, split))


def _model(values: Mapping[str, Any], pretrained: ModelSpec | None) -> ModelSpec:
    model = build(ModelSpec, {k: v for k, v in values.items() if not k.startswith("pretrained")}, "model")
    if not pretrained:
        return model
    size = min(pretrained.image_size, values["pretrained_max_size"])
    return dataclasses.replace(pretrained, image_size=size, precision=model.precision)


def _stages(settings: Settings) -> Iterator[Stage]:
    for name, values in sorted(settings["stages"].items(), key=lambda item: item[1]["order"]):
        objectives = []
        for kind, own in sorted(values["objectives"].items()):
            require_known("objective", kind, Objective.kinds)
            objectives.append(build(Objective.kinds[kind], own, f"stages.{name}.objectives.{kind}"))
        length = values["steps"] * settings["budget"]
        fields = {
            "name": name,
            "steps": max(round(length), 1) if length else 0,
            "objectives": [objective for objective in objectives if objective.weight],
            "optimizer": build(Optimizer, values["optimizer"], f"stages.{name}.optimizer"),
            "batch_norm": values["batch_norm"],
        }
        if fields["objectives"]:
            yield build(Stage, fields, f"stages.{name}")


def _require_complete(stages: list[Stage], protocol: Protocol, data: DataSpec, pretrained: bool) -> None:
    require(
        _has(data, SOURCE) or pretrained,
        "Give labelled images with --config.data.source=DIR, or start from --config.model.pretrained=NAME.",
    )
    require(
        _has(data, SOURCE) or _has(data, POOL), "Give --config.data.unlabelled=DIR, --config.data.source=DIR or both."
    )
    for stage in stages:
        require(
            _has(data, POOL) or POOL not in stage.splits, f"The {stage.name} stage needs --config.data.unlabelled=DIR."
        )
    attends = _has(data, SOURCE) and any(isinstance(o, Attention) for stage in stages for o in stage.objectives)
    require(
        attends or classifiers.ATTENTION not in protocol.classifiers,
        "The attention classifier needs the attention objective and a source.",
    )


def _require_needs(stages: list[Stage], trained: set[str]) -> None:
    for stage in stages:
        trained = trained | {objective.name for objective in stage.objectives}
        for objective in stage.objectives:
            for need in objective.needs:
                require(need in trained, f"{objective.name} needs {need} to be trained in its stage or before it.")


def _fine_tuning(stages: list[Stage], rate: float, has_source: bool) -> Iterator[Stage]:
    """Rates meant for random weights would wipe out pretrained ones, and so would small batches' statistics."""
    gentle = Optimizer("adamw", rate, head_rate=_NEW_HEADS_RATE / (rate or 1), weight_decay=0.0)
    for stage in stages:
        objectives = (
            stage.objectives if has_source else tuple(filter(None, (o.without_source() for o in stage.objectives)))
        )
        if objectives:
            optimizer = gentle if stage.images_a_step else stage.optimizer
            yield dataclasses.replace(stage, objectives=objectives, optimizer=optimizer, batch_norm="frozen")
