"""An encoder or a fitted classifier as an ONNX model that takes pictures of any size.

jax2onnx converts the JAX function of one framed image. Around it go the framing and a loop over the batch.
"""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np
from jax import Array
from PIL import Image

from cdfsl_jax import files
from cdfsl_jax.data.augment import Pixels
from cdfsl_jax.data.framing import CENTRE, Framing
from cdfsl_jax.data.images import read_image
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.features.readouts import FrozenEncoder, Readout
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.inference.fitted import FittedClassifier
from cdfsl_jax.inference.plain_programs import plain

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when ONNX Runtime starts
try:
    import jax2onnx
    import onnx
    import onnxruntime
except ModuleNotFoundError as error:
    raise UserError(f"Exporting to ONNX needs {error.name}. In a clone: pip install '.[onnx]'") from error

_OPSET, _IR_VERSION = 21, 10
_MOST_BYTES = 2**31 - 2**24  # of a protocol buffer, less room for the graph
_TOLERANCE = 0.01  # of the output's length, on a trial picture
_LIKE_PILLOW = {
    "bicubic": 'mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1',
    "bilinear": 'mode = "linear", antialias = 1, exclude_outside = 1',
    "nearest": 'mode = "nearest", nearest_mode = "round_prefer_ceil"',
}


def write_features(encoder: Encoder, readout: Readout, out: files.PathLike) -> None:
    frozen = _in_float32(encoder)
    _write(lambda pixels: readout(frozen, pixels), encoder, "features", {}, out)


def write_classifier(fitted: FittedClassifier, out: files.PathLike) -> None:
    require(
        not fitted.classifier.transductive,
        f"{fitted.classifier.name} is transductive: its answer for an image depends on all the other images, so it "
        "cannot be exported. Fit another classifier.",
    )
    require(len(fitted.classes) > 1, "A classifier of one class has no probabilities to export. Add a class.")
    frozen, readout, state = _in_float32(fitted.encoder), fitted.readout, jax.device_put(fitted.state)
    solver = fitted.classifier.bind(frozen, max(fitted.class_sizes.values()))

    def probabilities(pixels: Pixels) -> Array:
        return jax.nn.softmax(fitted.scale * solver.logits(state, solver.prepare(readout(frozen, pixels))))

    about = {"classes": json.dumps(fitted.classes), "classifier": fitted.classifier.label}
    _write(probabilities, fitted.encoder, "probabilities", about, out)


def _in_float32(encoder: Encoder) -> FrozenEncoder:
    """With JAX's arrays: a network's `+=` would change NumPy's in place."""
    model = dataclasses.replace(encoder.model, precision="float32")
    return jax.device_put(encoder.frozen.replace(model=model))


def _write(
    function: Callable[[Pixels], Array], encoder: Encoder, output: str, about: Mapping[str, str], out: files.PathLike
) -> None:
    framing = encoder.framing
    require(
        framing.interpolation in _LIKE_PILLOW, f"ONNX has no {framing.interpolation} resizing, which this model uses."
    )
    size = sum(array.nbytes for array in jax.tree.leaves(encoder.frozen))
    require(size < _MOST_BYTES, f"An ONNX file holds 2 GB, and this model has {size / 2**30:.1f}.")
    colours = np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8)
    picture = np.asarray(Image.fromarray(colours).resize((framing.short_side,) * 2))  # so that framing rounds nothing
    framed = read_image(picture, framing)[None]
    expected = np.asarray(jax.jit(jax.default_matmul_precision("highest")(function))(framed))
    try:
        model = _over_a_batch(_converted(function, framed), framing, output, expected.shape[1])
        onnx.helper.set_model_props(model, {**about, "framing": framing.fit, "size": str(framing.size)})
        content = model.SerializeToString()
        found = onnxruntime.InferenceSession(content).run(None, {"images": picture[None]})[0]
    except Exception as error:  # the converter and the runtime each have many kinds
        raise UserError(f"This model cannot be converted to ONNX: {str(error).strip()[:300]}") from error
    gap = np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-12)
    require(gap < _TOLERANCE, f"This model cannot be converted to ONNX: its {output} come out {gap:.0%} different.")
    files.write(out, content)


def _converted(function: Callable[[Pixels], Array], framed: np.ndarray) -> Any:
    for name in ("jax2onnx", "onnx_ir"):  # they warn of plug-ins for other libraries, and of each untyped value
        logging.getLogger(name).setLevel(logging.ERROR)
    given = [jax.ShapeDtypeStruct(framed.shape, framed.dtype)]
    return jax2onnx.to_onnx(plain(function, framed), given, opset=_OPSET, input_names=["framed"], output_names=["row"])


def _over_a_batch(converted: Any, framing: Framing, output: str, width: int) -> Any:
    model = onnx.parser.parse_model(f"""
        <ir_version: {_IR_VERSION}, opset_import: ["" : {_OPSET}]>
        cdfsl (uint8[batch, height, width, 3] images) => (float[batch, {width}] {output}) {{
            second_axis = Constant <value_ints = [1]> ()
            pictures = Unsqueeze (images, second_axis)
            rows = Scan <
                num_scan_inputs = 1,
                body = each (uint8[1, height, width, 3] picture) => (float[1, {width}] row) {{
                    {_framing_nodes(framing)}
                }}
            > (pictures)
            {output} = Squeeze (rows, second_axis)
        }}
    """)
    model.producer_name, model.producer_version = "cdfsl-jax", metadata.version("cdfsl-jax")
    (body,) = (field.g for node in model.graph.node for field in node.attribute if field.name == "body")
    body.node.extend(converted.graph.node)
    used = {name for node in body.node for name in node.input}  # ONNX Runtime would warn of each of the others
    body.initializer.extend(tensor for tensor in converted.graph.initializer if tensor.name in used)
    model.functions.extend(converted.functions)
    model.opset_import.extend(entry for entry in converted.opset_import if entry.domain)
    return model


def _framing_nodes(framing: Framing) -> str:
    """From `picture` to `framed`, as `framing.frame` does it, up to the rounding between its two passes."""
    centred = f"""
        short_side = Constant <value_int = {framing.short_side}> ()
        lengths = Shape <start = 1, end = 3> (picture)
        shortest = ReduceMin (lengths)
        stretched = Mul (lengths, short_side)
        scaled = Div (stretched, shortest)
    """
    return f"""
        square = Constant <value_ints = [{framing.size}, {framing.size}]> ()
        {centred if framing.fit == CENTRE else "scaled = Identity (square)"}
        resized = Resize <axes = [1, 2], {_LIKE_PILLOW[framing.interpolation]}> (picture, , , scaled)
        two = Constant <value_int = 2> ()
        spare = Sub (scaled, square)
        starts = Div (spare, two)
        ends = Add (starts, square)
        spatial_axes = Constant <value_ints = [1, 2]> ()
        framed = Slice (resized, starts, ends, spatial_axes)
    """
