"""An experiment from start to end: check the input, train the stages, evaluate, and write the results."""

import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from cdfsl_jax import console, files, hosts, parallel, runtime, tensor_file, workdir
from cdfsl_jax.config import plan as planning
from cdfsl_jax.config.loading import Settings
from cdfsl_jax.config.plan import Plan
from cdfsl_jax.data import sources, splits
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.data.sources import POOL, SOURCE, TEST, VAL
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.evaluation import classifiers, embedding, episodes, whitening
from cdfsl_jax.inference import encoder as encoders
from cdfsl_jax.inference import runs, scoring
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.models import attention, backbones
from cdfsl_jax.objectives import Attention, Decoder, ProtoNet, Stylize
from cdfsl_jax.pretrained import adain_files
from cdfsl_jax.reporting import page, pictures
from cdfsl_jax.training import loop
from cdfsl_jax.training.checkpoints import Snapshot
from cdfsl_jax.training.shared_stages import SharedStages
from cdfsl_jax.training.step import State

_WHITENING_IMAGES, _SHIFT_IMAGES = 4000, 500


def run(
    settings: Settings, path: files.PathLike | None = None, stage_cache: files.PathLike | None = None
) -> tuple[epath.Path, dict[str, Any]]:
    """Runs or resumes the experiment. Returns its work directory and the content of its results.json."""
    began, folder = time.monotonic(), workdir.locate(path, settings)
    workdir.require_same_run(folder, settings)
    pretrained = runs.load(settings["model"]["pretrained"]) if settings["model"]["pretrained"] else None
    plan = planning.make(settings, pretrained.model if pretrained else None)
    start = _starting_state(plan, settings, pretrained)
    console.say(runtime.describe_devices())
    data = _load_data(plan)
    hosts.wait_for_hosts("data loaded")
    workdir.require_same_run(folder, settings, _fingerprints(data.training))
    if finished := _finished_results(folder, data):
        console.say(f"{folder} is already finished.")
        return folder, finished
    with workdir.claimed(folder, settings, _fingerprints(data.training)):
        console.say(f"Work directory: {folder}")
        shared = None
        if stage_cache:
            weights = files.checksum(tensor_file.flatten(start._replace(optimizer={})._asdict()))
            shared = SharedStages(epath.Path(stage_cache), plan.schedule, data.training, weights)
        trained = loop.train(plan.schedule, start, data.training, folder, plan.data.device_gigabytes, shared)
        return folder, _conclude(folder, plan, settings, data, trained, began)


def _fingerprints(sets: Mapping[str, ImageSet]) -> dict[str, str]:
    return {name: images.fingerprint for name, images in sets.items()}


def _starting_state(plan: Plan, settings: Settings, pretrained: Encoder | None) -> State:
    model, key = plan.schedule.model, jax.random.key(plan.schedule.seed)
    variables = (
        pretrained.variables if pretrained else parallel.to_host(jax.jit(backbones.init, static_argnums=0)(model, key))
    )
    if not settings["stylizer"]["vgg"]:
        return State(variables, {}, {}, [])
    vgg, decoder = adain_files.load(settings["stylizer"]["vgg"], settings["stylizer"]["decoder"])
    return State(variables, {Decoder.name: decoder}, {Decoder.name: {"vgg": vgg}}, [])


def _load_data(plan: Plan) -> splits.Splits:
    """Checks the classes twice: before the long decoding, and after it has dropped broken files and duplicates."""
    listings = {name: found for name in sources.SPLITS if (found := sources.find(plan.data, name))}
    _require_classes(plan, {name: (found.origin, found.class_sizes) for name, found in listings.items()})
    data = splits.load(listings, encoders.framing(plan.schedule.model))
    sets = data.training | data.held_out
    _require_classes(plan, {name: (images.origin, images.class_sizes) for name, images in sets.items()})
    counts = (
        f"{name} {len(s):,} images" + (f" of {len(s.classes):,} classes" if s.classes else "")
        for name, s in sets.items()
    )
    console.say(f"Data: {'; '.join(counts)}.")
    return data


def _require_classes(plan: Plan, found: Mapping[str, tuple[str, dict[str, int]]]) -> None:
    protocol = plan.protocol
    for name in {VAL, TEST} & found.keys():
        episodes.require_enough(*found[name], protocol.way, max(protocol.shots), protocol.query, "--config.eval.query")
    if SOURCE not in found:
        return
    origin, sizes = found[SOURCE]
    require(len(sizes) >= 2, f"{origin} has {len(sizes)} class, and training needs at least 2.")
    for name, size in sizes.items():
        require(size, f"Class {name!r} in {origin} has 0 usable images.")
    for stage in plan.schedule.stages:
        for objective in stage.objectives:
            if isinstance(objective, ProtoNet):
                option = f"--config.stages.{stage.name}.objectives.{objective.name}.query"
                episodes.require_enough(origin, sizes, objective.way, max(objective.shots), objective.query, option)


def _finished_results(folder: epath.Path, data: splits.Splits) -> dict[str, Any] | None:
    """The stored results, if every output is there, intact, and about these images."""
    if not all((folder / name).exists() for name in (workdir.RESULTS, workdir.ENCODER, workdir.REPORT)):
        return None
    try:
        results = runs.read_record(folder).results
        runs.load(folder)
    except (UserError, OSError) as error:
        console.say(f"{error} Making it again from the last checkpoint.")
        return None
    stored = {name: split["fingerprint"] for name, split in results["data"].items()}
    return results if stored == _fingerprints(data.training | data.held_out) else None


def _finished_encoder(plan: Plan, settings: Settings, training: Mapping[str, ImageSet], state: State) -> Encoder:
    model = plan.schedule.model

    def sample(split: str, most: int) -> np.ndarray:
        chosen = np.sort(np.random.default_rng(0).permutation(len(training[split]))[:most])
        return embedding.embed(embedding.Adapted(model, state.encoder), training[split].select(chosen))

    pool = sample(POOL if POOL in training else SOURCE, _WHITENING_IMAGES)
    fitted = whitening.fit(pool, sample(SOURCE, _SHIFT_IMAGES) if SOURCE in training else None)
    layers = state.heads.get(Attention.name, {})
    if classifiers.ATTENTION in plan.protocol.classifiers and not layers:  # untrained: a layer that changes nothing
        layers = parallel.to_host(attention.init(jax.random.key(0), model, (4,), ("support",)))
    return Encoder(model, state.encoder, plan.protocol, layers, hosts.from_first_host(fitted), settings)


def _conclude(
    folder: epath.Path, plan: Plan, settings: Settings, data: splits.Splits, trained: Snapshot, began: float
) -> dict[str, Any]:
    encoder, first_host = _finished_encoder(plan, settings, data.training, trained.state), jax.process_index() == 0
    if first_host:
        encoder.save(folder / workdir.ENCODER)
        files.write_arrays(folder / workdir.TRAINING_DIGESTS, {name: s.digests for name, s in data.training.items()})
    scored = {
        name: scoring.score_images(encoder, plan.protocol, plan.schedule.seed, images)
        for name, images in data.held_out.items()
    }
    stylize = plan.schedule.objectives.get(Stylize.name)
    results = {
        "results": [result for result, _ in scored.get(TEST, [])],
        "validation": [result for result, _ in scored.get(VAL, [])],
        "format": workdir.FORMAT,
        "config": settings,
        "seed": plan.schedule.seed,
        "data": data.describe(),
        "devices": trained.devices or jax.device_count(),
        "images_encoded": plan.schedule.images_encoded,
        "stylizer": ("pretrained VGG" if settings["stylizer"]["vgg"] else "trained in the run") if stylize else None,
        "time": {"training_seconds": trained.seconds, "command_seconds": time.monotonic() - began},
        **runtime.describe(),
    }
    details = (
        pictures.details(encoder, data.held_out[TEST], [scores for _, scores in scored[TEST]]) if TEST in scored else {}
    )
    if first_host:
        if isinstance(stylize, Stylize):
            sheet = pictures.stylized_sheet(
                stylize, encoder.model, trained.state.heads, trained.state.buffers, data.training
            )
            files.write(folder / workdir.STYLIZED, sheet)
        files.write_arrays(folder / workdir.DETAILS, details)
        files.write_json(folder / workdir.RESULTS, results)
        files.write(folder / workdir.REPORT, page.render([runs.read_record(folder)]))
    hosts.wait_for_hosts("results written")
    return results
