"""What each command does with its parsed options. Results go to standard output, and all else to standard error."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from cdfsl_jax import api, console, files, hosts, runtime
from cdfsl_jax.config import loading
from cdfsl_jax.data import demo, folders
from cdfsl_jax.data.images import BrokenImage
from cdfsl_jax.errors import require
from cdfsl_jax.evaluation import classifiers
from cdfsl_jax.inference import streaming
from cdfsl_jax.inference.streaming import Labeller, Prediction
from cdfsl_jax.reporting import tables

NONE_OF_THESE = "none of these"


def run(options: Namespace) -> int:
    """Returns the exit code."""
    if options.command in ("export", "report"):
        runtime.leave_accelerators_alone()
    if options.command in ("train", "eval"):
        runtime.keep_freed_memory()
        if options.distributed or (options.coordinator, options.hosts, options.host_id) != (None, None, None):
            with hosts.joined(options.coordinator, options.hosts, options.host_id):
                return _run(options)
    return _run(options)


def _run(options: Namespace) -> int:
    if hasattr(options, "out"):
        files.require_writable(options.out)
    action = {
        "train": _train,
        "eval": _evaluate,
        "embed": _embed,
        "predict": _predict,
        "export": _export,
        "report": _report,
    }
    broken = action[options.command](options)
    if broken:
        console.say(f"{broken:,} of the files could not be read.")
    return 1 if broken else 0


def _show(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _train(options: Namespace) -> None:
    require(bool(options.name) != bool(options.config), f"Name one config: {', '.join(loading.shipped())}, or a file.")
    config = options.name or options.config
    settings = loading.load(config, options.overrides)
    if options.print_config:
        return _show("\n".join(f"{key} = {json.dumps(value)}" for key, value in loading.flatten(settings).items()))
    if settings["data"]["preset"] == "demo":
        console.say(
            f"This is a demo on generated glyphs. For real data: cdfsl train {settings['name']}:folders "
            "--config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR"
        )
        console.say(f"Its images are in {demo.folder()}")
    trained = api.train(config, options.overrides, options.workdir, options.stage_cache)
    if not trained.results["results"]:
        console.say("There are no test images, so there is no test accuracy.")
    _show(tables.for_terminal(trained.results))
    return console.say(
        f"Report: {trained.workdir}/report.html\nNext: cdfsl predict {trained.workdir} --support DIR IMAGE..."
    )


def _evaluate(options: Namespace) -> None:
    require(bool(options.run) != bool(options.features), "Give either RUN or --features FILE.npz.")
    task = {name: getattr(options, name) for name in ("classifier", "way", "shot", "query", "episodes", "seed")}
    if options.run:
        results = api.evaluate(options.run, options.test, options.support, **task)
    else:
        require(not (options.test or options.support), "--test and --support need a RUN to embed their images.")
        arrays = files.read_arrays(options.features, ("features", "labels", "adapted"))
        for name in ("features", "labels"):
            require(name in arrays, f"{options.features} has no array named {name!r}.")
        results = api.evaluate_features(
            arrays["features"], arrays["labels"], adapted=bool(arrays.get("adapted")), **task
        )
    _show(json.dumps(results, indent=1) if options.json else tables.for_terminal(results))


class _BrokenFiles:
    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: BrokenImage) -> None:
        self.count += 1
        console.say(f"Cannot read {error}")


def _embed(options: Namespace) -> int:
    listing, encoder, broken = folders.labelled_if_possible(options.folder), api.load(options.run), _BrokenFiles()
    classifier = options.classifier or encoder.own_classifier
    if encoder.attention_layers:
        console.say("These features leave the attention layers out, since attention depends on the episode.")
    listing, features = streaming.read_out_all(encoder, encoder.feature_readout(classifier), listing, broken)
    arrays: dict[str, Any] = {"features": features, "paths": np.array(listing.names)}
    if listing.labels:
        arrays["labels"] = np.array(listing.labels)
    if classifier.startswith(classifiers.ADAPTED):
        arrays["adapted"] = True
    files.write_arrays(options.out, arrays)
    console.say(f"Wrote {len(features):,} x {features.shape[1]:,} features to {options.out}.")
    return broken.count


def _predict(options: Namespace) -> int:
    support, images, broken = folders.labelled(options.support), api.as_listing(options.images), _BrokenFiles()
    encoder = api.load(options.run)
    labeller = Labeller.fit(encoder, options.classifier or encoder.own_classifier, support, broken)
    console.say(_expectation(labeller))
    marks = {"transductive": True} if labeller.predictor.classifier.transductive else {}
    (_print_json if options.json else _print_csv)(labeller.predict(images, options.reject, broken), marks)
    return broken.count


def _expectation(labeller: Labeller) -> str:
    fitted, validation = labeller.predictor, labeller.predictor.validation
    summary = f"Support: {len(fitted.examples):,} images of {len(labeller.classes):,} classes. "
    summary += f"Classifier: {labeller.classifier}"
    if fitted.classifier.transductive:
        return (
            f"{summary} (transductive: each answer depends on the other images, so there is no leave-one-out accuracy)."
        )
    if validation is None:
        return f"{summary}. Leave-one-out accuracy needs two classes, and a class with two images."
    method = f"{validation.folds}-fold" if validation.folds else "Leave-one-out"
    return f"{summary}. {method} accuracy: {validation.accuracy:.1f}% ({validation.correct:,} of {validation.tried:,})."


def _print_csv(predictions: Iterable[Prediction], marks: dict[str, bool]) -> None:
    sys.stdout.write(tables.csv_line([*Prediction._fields, *marks]))
    for path, label, confidence in predictions:
        sys.stdout.write(
            tables.csv_line([path, NONE_OF_THESE if label is None else label, round(confidence, 6), *marks.values()])
        )
    sys.stdout.flush()


def _print_json(predictions: Iterable[Prediction], marks: dict[str, bool]) -> None:
    sys.stdout.write("[")
    for number, prediction in enumerate(predictions):
        sys.stdout.write(f"{',' if number else ''}\n{json.dumps(prediction._asdict() | marks)}")
    print("\n]", flush=True)


def _export(options: Namespace) -> None:
    api.export(options.run, options.out)
    console.say(f"Wrote {options.out}.")


def _report(options: Namespace) -> None:
    api.report(options.runs, options.out)
    console.say(f"Wrote {options.out}.")
