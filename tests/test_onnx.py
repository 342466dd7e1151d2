"""Exported ONNX models against the JAX functions that they come from."""

import dataclasses
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import cdfsl_jax
from cdfsl_jax.data.framing import Framing
from cdfsl_jax.data.images import read_image
from cdfsl_jax.evaluation.spec import EvalSpec
from cdfsl_jax.features.readouts import FrozenEncoder
from cdfsl_jax.inference import given, plain_programs
from cdfsl_jax.models import backbones
from cdfsl_jax.models.vit import Transformer
from tests import support

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime, onnx, _ = map(pytest.importorskip, ("onnxruntime", "onnx", "jax2onnx"))
pytestmark = pytest.mark.xdist_group("onnx")

MODELS = {
    "resnet": {"backbone": "resnet10", "width": 0.125, "framing": "centre", "zoom": 1.14, "interpolation": "bilinear"},
    "dinov2": {"network": Transformer(16, 4, 2, 32, patch=14, grid=5, layer_scale=True, registers=2)},
}


def pictures(count, height, width):
    coarse = np.random.default_rng(height).integers(0, 256, (count, 5, 5, 3), np.uint8)
    return coarse.repeat(height // 5, 1).repeat(width // 5, 2)


def untrained(name):
    model = backbones.ModelSpec(image_size=32, **MODELS[name])
    variables = jax.jit(backbones.init, static_argnums=0)(model, jax.random.key(0))
    return cdfsl_jax.Encoder(FrozenEncoder(model, variables), EvalSpec(classifiers=("cued",)))


@pytest.mark.parametrize("name", ["conv4", *MODELS])
def test_probabilities_are_those_of_predict_at_any_batch_and_size(command, trained, data, tmp_path, name):
    run, classifier = (trained, "adapted-cued") if name == "conv4" else (untrained(name), None)
    examples = support.write_classes(tmp_path / "few", ["猫", "b", "=a"], 3, seed=0)
    fitted = cdfsl_jax.fit(run, examples, tmp_path / "f.safetensors", classifier)
    assert command("export", tmp_path / "f.safetensors", "--out", tmp_path / "f.onnx").code == 0
    onnx.checker.check_model(tmp_path / "f.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "f.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["=a", "b", "猫"]
    assert tmp_path.name.encode() not in (tmp_path / "f.onnx").read_bytes()
    assert b"cdfsl_jax/" not in (tmp_path / "f.onnx").read_bytes()
    for batch in (pictures(1, 15, 20), pictures(5, 200, 65)):
        expected = [judgement.probabilities for judgement in fitted.judgements(given.listing(batch))]
        np.testing.assert_allclose(session.run(None, {"images": batch})[0], expected, atol=2e-2)


def test_an_encoder_gives_its_features_and_replaces_only_its_own_kind(command, trained, tmp_path):
    (tmp_path / "other.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    command("export", trained.workdir, "--out", tmp_path / "other.onnx").refused("exists, and is not")
    for classifier in ("adapted-ridge", "cued"):
        assert command("export", trained.workdir, "--out", tmp_path / "e.onnx", "--classifier", classifier).code == 0
        (found,) = onnxruntime.InferenceSession(tmp_path / "e.onnx").run(["features"], {"images": pictures(2, 40, 55)})
        np.testing.assert_allclose(found, cdfsl_jax.embed(trained, pictures(2, 40, 55), classifier), 2e-2, 5e-3)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("fit", ["whole", "centre"])
def test_the_framing_is_pillows(fit, interpolation):
    from cdfsl_jax.inference import onnx_file

    framing = Framing(32, 37, fit, interpolation)
    graph = f"g (uint8[1, h, w, 3] picture) => (uint8[1, 32, 32, 3] framed) {{{onnx_file._framing_nodes(framing)}}}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for shape in ((32, 32), (100, 61), (20, 13), (32, 300), (1, 1)):
        noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        found = session.run(None, {"picture": noise[None]})[0][0]
        assert np.abs(found.astype(int) - read_image(noise, framing)).mean() < 0.5


def test_what_cannot_be_exported_is_refused_with_the_cause(trained, data, tmp_path, monkeypatch):
    def refused(run, cause):
        with pytest.raises(cdfsl_jax.UserError, match=cause):
            cdfsl_jax.export(run, tmp_path / "m.onnx")
        assert not Path(tmp_path / "m.onnx").exists()

    encoder = cdfsl_jax.load(trained)
    refused(cdfsl_jax.fit(encoder, data / "test", classifier="tim"), "tim is transductive")
    support.copy_images(data / "test/j", tmp_path / "one/j", 4)
    refused(cdfsl_jax.fit(encoder, tmp_path / "one"), "one class")
    model = dataclasses.replace(encoder.model, interpolation="lanczos")
    refused(dataclasses.replace(encoder, frozen=encoder.frozen.replace(model=model)), "no lanczos")
    monkeypatch.setitem(plain_programs._REWRITTEN, "rsqrt", lambda x, **_: x)  # as a faulty converter would
    refused(encoder, "come out .* different")
    monkeypatch.delitem(sys.modules, "cdfsl_jax.inference.onnx_file")
    monkeypatch.delattr("cdfsl_jax.inference.onnx_file")
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    refused(encoder, r"pip install '\.\[onnx\]'")
