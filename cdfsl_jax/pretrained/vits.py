"""Converters for the vision transformers of transformers. A config leaves out what is at its class's default."""

import re
from typing import Any

from cdfsl_jax.errors import require_known
from cdfsl_jax.models.vit import Transformer
from cdfsl_jax.pretrained import preprocessing
from cdfsl_jax.pretrained.family import ZEROS, Config, Conversion, Rules

_BASE: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}
_BASE |= {"patch_size": 16, "image_size": 224}
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu", "silu": "silu"}

_GOOGLE_NAMES = (
    (r"\.(query|key|value)\.", r".attention.attention.\1."),
    (r"\.out\.", ".attention.output.dense."),
    (r"block4\.norm", "layernorm"),
    (r"block1\.patches", "embeddings.patch_embeddings.projection"),
    (r"block1\.positions", "embeddings.position_embeddings"),
)
_DINO_NAMES = (
    (r"\.scale(\d)$", r".layer_scale\1.lambda1"),
    (r"block1\.class_token", "embeddings.cls_token"),
    (r"block1\.registers", "embeddings.register_tokens"),
)
_CLIP_NAMES = (
    (r"(?<=\d)\.(q|k|v|out)(?:uery|ey|alue)?\.", r".self_attn.\1_proj."),
    (r"\.(fc\d)", r".mlp.\1"),
    (r"\.norm(\d)", r".layer_norm\1"),
    (r"block4\.norm", "post_layernorm"),
    (r"block1\.patches", "embeddings.patch_embedding"),
    (r"block1\.positions", "embeddings.position_embedding.weight"),
)


def _network(config: Config, activation: str, epsilon: float, **particular: Any) -> Transformer:
    config = {**_BASE, "hidden_act": activation, "layer_norm_eps": epsilon, **config}
    require_known("activation", config["hidden_act"], _ACTIVATIONS)
    return Transformer(
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        patch=config["patch_size"],
        grid=config["image_size"] // config["patch_size"],
        activation=_ACTIVATIONS[config["hidden_act"]],
        epsilon=config["layer_norm_eps"],
        **particular,
    )


def _layers(network: Transformer, name: str) -> Rules:
    """Their layers are numbered through the whole network."""

    def renumber(found: re.Match) -> str:
        return f"{name}.{network.layers_of(int(found[1]))[int(found[2])]}"

    return ((r"block(\d)\.layer(\d+)", renumber),)


def _without_biases(**has_bias: bool) -> Rules:
    """Each keyword lists dense layers, with underscores between them."""
    return tuple((rf".*\.({names.replace('_', '|')})\.bias", ZEROS) for names, has in has_bias.items() if not has)


def vit(config: Config) -> Conversion:
    network = _network(config, "gelu", 1e-12)
    rules = (
        *_without_biases(query_key_value=config.get("qkv_bias", True)),
        *_layers(network, "encoder.layer"),
        *_GOOGLE_NAMES,
        (r"block1\.class_token", "embeddings.cls_token"),
        (r"\.norm1", ".layernorm_before"),
        (r"\.norm2", ".layernorm_after"),
        (r"\.fc1", ".intermediate.dense"),
        (r"\.fc2", ".output.dense"),
    )
    return Conversion(network, rules, ("", "vit."), preprocessing.HALVES | {"resample": preprocessing.BILINEAR})


def dinov2(config: Config) -> Conversion:
    with_registers, gated = config["model_type"] != "dinov2", config.get("use_swiglu_ffn", False)
    hidden = int(config.get("hidden_size", 768) * config.get("mlp_ratio", 4))
    mlp = {"intermediate_size": (hidden * 2 // 3 + 7) // 8 * 8, "hidden_act": "silu"} if gated else {}
    network = _network(
        {"patch_size": 16 if with_registers else 14, **config, "intermediate_size": hidden, **mlp},
        "gelu",
        1e-6,
        registers=config.get("num_register_tokens", 4) if with_registers else 0,
        antialias=with_registers,
        gated=gated,
        layer_scale=True,
    )
    gated_names = (r"\.fc1(.*)", r".mlp.weights_in\1#0/2"), (r"\.up(.*)", r".mlp.weights_in\1#1/2")
    rules = (
        *_without_biases(query_key_value=config.get("qkv_bias", True)),
        *_layers(network, "encoder.layer"),
        *_GOOGLE_NAMES,
        *_DINO_NAMES,
        *((*gated_names, (r"\.fc2", ".mlp.weights_out")) if gated else ((r"\.(fc\d)", r".mlp.\1"),)),
    )
    return Conversion(network, rules, ("", f"{config['model_type']}."), preprocessing.CLIP)


def dinov3(config: Config) -> Conversion:
    gated = config.get("use_gated_mlp", False)
    network = _network(
        {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, **config},
        "gelu",
        1e-5,
        registers=config.get("num_register_tokens", 0),
        rotary_base=config.get("rope_theta", 100.0),
        gated=gated,
        layer_scale=True,
    )
    biases = {"query": "query", "key": "key", "value": "value", "out": "proj", "fc1_up_fc2": "mlp"}
    rules = (
        *_without_biases(**{ours: config.get(f"{theirs}_bias", ours != "key") for ours, theirs in biases.items()}),
        *_layers(network, "layer"),
        *_DINO_NAMES,
        (r"\.(q|k|v|o)(?:uery|ey|alue|ut)\.", r".attention.\1_proj."),
        (r"\.up\.", ".mlp.up_proj."),
        (r"\.fc1\.", ".mlp.gate_proj." if gated else ".mlp.up_proj."),
        (r"\.fc2\.", ".mlp.down_proj."),
        (r"block4\.norm", "norm"),
        (r"block1\.patches", "embeddings.patch_embeddings"),
    )
    return Conversion(network, rules, ("",), preprocessing.IMAGENET | {"resample": preprocessing.BILINEAR})


def clip(config: Config) -> Conversion:
    """The features are those before the projection to the text's space, as in the paper's linear probes."""
    network = _network({"patch_size": 32, **config.get("vision_config", config)}, "quick_gelu", 1e-5, first_norm=True)
    rules = (
        *_without_biases(patches=False),
        *_layers(network, "encoder.layers"),
        *_CLIP_NAMES,
        (r"block1\.class_token", "embeddings.class_embedding"),
        (r"block1\.first_norm", "pre_layrnorm"),  # so spelt in the files
    )
    return Conversion(network, rules, ("", "vision_model."), preprocessing.CLIP)


def siglip(config: Config) -> Conversion:
    network = _network(config.get("vision_config", config), "gelu_pytorch_tanh", 1e-6, pooling="attention")
    thirds = enumerate(("query", "key", "value"))
    rules = (
        *((rf"block4\.pool\.{name}\.(.*)", rf"head.attention.in_proj_\1#{place}/3") for place, name in thirds),
        (r"block4\.pool\.out", "head.attention.out_proj"),
        (r"block4\.pool\.norm", "head.layernorm"),
        (r"block4\.pool", "head"),
        *_layers(network, "encoder.layers"),
        *_CLIP_NAMES,
    )
    return Conversion(network, rules, ("", "vision_model."), preprocessing.HALVES)
