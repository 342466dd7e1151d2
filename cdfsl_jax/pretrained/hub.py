"""timm's ResNets and DINOv2, from the Hugging Face hub or a folder."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from cdfsl_jax import files
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.models import backbones
from cdfsl_jax.models.backbones import ModelSpec, Variables

CONFIG, WEIGHTS = "config.json", "model.safetensors"

_DINOV2_BY_WIDTH = {384: "dinov2_small", 768: "dinov2_base", 1024: "dinov2_large"}
_TIMM_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "variance": "running_var",
}
_TIMM_NAMES = (
    (r"block1\.(conv|bn)_stem", r"\g<1>1"),
    (r"block(\d)\.unit(\d)", r"layer\1.\2"),
    ("conv_shortcut", "downsample.0"),
    ("bn_shortcut", "downsample.1"),
)
_DINOV2_NAMES = (
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.(query|key|value)\.", r".attention.attention.\1."),
    (r"\.out\.", ".attention.output.dense."),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"\.scale(\d)$", r".layer_scale\1.lambda1"),
    (r"block4\.norm\.", "layernorm."),
    (r"block1\.patches", "embeddings.patch_embeddings.projection"),
    (r"block1\.positions", "embeddings.position_embeddings"),
    (r"block1\.class_token", "embeddings.cls_token"),
)


def from_hub(name: str) -> tuple[ModelSpec, Variables]:
    model, rename = _describe(_download(name, CONFIG), name)  # before the weights, which may be large
    return model, _convert(_download(name, WEIGHTS), model, rename)


def from_folder(folder: Path) -> tuple[ModelSpec, Variables]:
    model, rename = _describe(folder / CONFIG, str(folder))
    return model, _convert(folder / WEIGHTS, model, rename)


def _download(name: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    with contextlib.suppress(errors.LocalEntryNotFoundError):  # a model fetched once needs no network
        return Path(hf_hub_download(name, file, local_files_only=True))
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the hub's client passes on its transport's kinds
        raise UserError(
            f"{name} is not a run on this machine, and its {file} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Without a network, give a folder that holds {CONFIG} and {WEIGHTS}."
        ) from error


def _describe(path: Path, name: str) -> tuple[ModelSpec, Callable[[str], str]]:
    """The network with its published preprocessing, and the file's name for each of our weights."""
    config = files.read_json(path)
    if config.get("model_type") == "dinov2" and config.get("hidden_size") in _DINOV2_BY_WIDTH:
        model = ModelSpec(_DINOV2_BY_WIDTH[config["hidden_size"]], image_size=224, zoom=256 / 224, precision="float32")
        return model, partial(_dinov2_name, config["num_hidden_layers"] // len(backbones.BLOCKS))
    supported = config.get("architecture") in ("resnet18", "resnet50")
    require(supported, f"{name} is not one of the supported models: timm's resnet18 and resnet50, and DINOv2.")
    preprocessing = config["pretrained_cfg"]
    usual = (tuple(preprocessing["mean"]), tuple(preprocessing["std"])) == (
        backbones.IMAGENET_MEAN,
        backbones.IMAGENET_STD,
    )
    require(usual, f"{name} does not normalise its input with ImageNet's statistics, which is not supported.")
    size = preprocessing["input_size"][-1]
    zoom = int(size / preprocessing["crop_pct"]) / size
    return ModelSpec(config["architecture"], image_size=size, zoom=zoom, precision="float32"), _timm_name


def _renamed(name: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _timm_name(name: str) -> str:
    layer, _, leaf = name.rpartition(".")
    return f"{_renamed(layer, _TIMM_NAMES)}.{_TIMM_LEAVES[leaf]}"


def _dinov2_name(layers_a_block: int, name: str) -> str:
    name = re.sub(
        r"block(\d)\.layer(\d)", lambda m: f"encoder.layer.{(int(m[1]) - 1) * layers_a_block + int(m[2])}", name
    )
    return _renamed(name, _DINOV2_NAMES)


def _convert(path: Path, model: ModelSpec, rename: Callable[[str], str]) -> Variables:
    def convert(key: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        weight = stored[rename(".".join(key[1:]))].astype(np.float32, copy=False)
        if key[-1] == "kernel":  # PyTorch has the outputs first
            weight = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
        return np.ascontiguousarray(weight.reshape(shape))

    wanted = traverse_util.flatten_dict(jax.eval_shape(partial(backbones.init, model), jax.random.key(0)))
    try:
        stored = safetensors.numpy.load_file(path)
        return traverse_util.unflatten_dict({key: convert(key, leaf.shape) for key, leaf in wanted.items()})
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} does not hold the weights of a {model.backbone}: {error}.") from error
