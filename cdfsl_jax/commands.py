"""What each command does with its parsed options. Results go to standard output, and all else to standard error."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import numpy as np

from cdfsl_jax import api, console, files, hosts, outputs, runtime
from cdfsl_jax.data import demo, folders, sources
from cdfsl_jax.data.images import BrokenImage
from cdfsl_jax.data.label_tables import NONE_OF_THESE
from cdfsl_jax.errors import require
from cdfsl_jax.features.readouts import AfterBlock
from cdfsl_jax.inference import given, streaming
from cdfsl_jax.inference.fitted import FittedClassifier, Prediction
from cdfsl_jax.inference.runs import Run
from cdfsl_jax.reporting import tables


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
    action = {
        "train": _train,
        "eval": _evaluate,
        "embed": _embed,
        "predict": _predict,
        "suggest": _suggest,
        "label": _label,
        "export": _export,
        "report": _report,
    }
    broken = action[options.command](options)
    if broken:
        console.say(f"{broken:,} of the files could not be read.")
    return 1 if broken else 0


def _show(text: str) -> None:
    if hosts.is_first():
        print(text, flush=True)


def _train(options: Namespace) -> None:
    from cdfsl_jax.config import flat, loading, resuming

    require(bool(options.name) != bool(options.config), f"Name one config: {', '.join(loading.shipped())}, or a file.")
    config = options.name or options.config
    request = loading.request(config, options.overrides)
    if options.print_config:
        settings = flat.flatten(resuming.settle(request, options.workdir).settings)
        return _show("\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()))
    if request.written["data"]["preset"] == "demo":
        console.say(
            f"This is a demo on generated glyphs. For real data: cdfsl train {request.written['name']}:folders "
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
        results = api.evaluate(_viewed(options), options.test, options.support, **task)
    else:
        for name in ("test", "support", "framing", "bands", "range"):
            require(getattr(options, name) is None, f"--{name} is about images, so it needs a RUN.")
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
    outputs.check(options.out, outputs.FEATURES, [options.run])
    table = sources.is_table(options.folder)
    listing = sources.at(options.folder) if table else folders.labelled_if_possible(options.folder)
    loaded, broken = api.load(_viewed(options)), _BrokenFiles()
    encoder, classifier = loaded.ranged_on(listing), loaded.classifier(options.classifier)
    if encoder.reading != loaded.reading:
        low, high = encoder.reading.integer_range or encoder.reading.float_range
        console.say(f"To read other deep images as these are read, give --range={low:g},{high:g}.")
    readout = encoder.readout(classifier)
    if isinstance(readout, AfterBlock):
        console.say(f"These are the plain features: what {classifier.name} adds depends on the task.")
    listing, features = streaming.read_out_all(encoder, readout.exported, listing, broken)
    arrays: dict[str, Any] = {"features": features, "paths": np.array(listing.names)}
    if listing.labels:
        arrays["labels"] = np.array(listing.labels)
    if classifier.adapted:
        arrays["adapted"] = True
    files.write_arrays(options.out, arrays)
    console.say(f"Wrote {features.shape[1]:,} features for each of {listing.counts()} to {options.out}.")
    return broken.count


def _predict(options: Namespace) -> int:
    support, images = given.labelled(options.support, "support"), given.listing(options.images)
    encoder, broken = api.load(_viewed(options)), _BrokenFiles()
    classifier = encoder.classifier(options.classifier)
    console.say(f"Support: {support.counts()}. Classifier: {classifier.label}.")
    fitted = FittedClassifier.fit(encoder, classifier, support, broken)
    predictions = fitted.predict(images, options.reject, broken)
    console.say(_expectation(fitted))
    (_print_json if options.json else _print_csv)(
        predictions, {"transductive": True} if classifier.transductive else {}
    )
    return broken.count


def _viewed(options: Namespace) -> Run:
    changes = {name: value for name in ("framing", "bands", "range") if (value := getattr(options, name)) is not None}
    return api.load(options.run, **changes) if changes else options.run


def _expectation(fitted: FittedClassifier) -> str:
    if fitted.classifier.transductive:
        return "It is transductive: each answer depends on the other images, so the examples cannot test it."
    if len(fitted.classes) == 1:
        return "With one class, the confidence is the share of its own images that are less like it."
    if (found := fitted.validation) is None:
        return "No accuracy can be estimated: no class has a second example."
    figure = f"{found.accuracy:.1f}% (95% interval {found.low:.0f} to {found.high:.0f}, from {found.tried:,} examples)"
    if not found.untested:
        return f"Expected accuracy: {figure}."
    untested = ", ".join(map(repr, found.untested[:10])) + ", ..." * (len(found.untested) > 10)
    tested = f"{len(fitted.classes) - len(found.untested):,} of the {len(fitted.classes):,} classes"
    return f"Expected accuracy on {tested}: {figure}. Not tested, for lack of a second example: {untested}."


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


def _suggest(options: Namespace) -> int:
    from cdfsl_jax.labelling import commands

    broken = _BrokenFiles()
    commands.suggest(_viewed(options), options.folder, options.count, options.labels, broken)
    return broken.count


def _label(options: Namespace) -> None:
    from cdfsl_jax.labelling import commands

    commands.label(_viewed(options), options.folder, options.labels, options.port, _BrokenFiles())


def _export(options: Namespace) -> None:
    api.export(options.run, options.out)
    console.say(f"Wrote {options.out}.")


def _report(options: Namespace) -> None:
    api.report(options.runs, options.out)
    console.say(f"Wrote {options.out}.")
