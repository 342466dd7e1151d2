"""Converters for the ResNets of timm and of transformers."""

from cdfsl_jax.errors import require
from cdfsl_jax.models import backbones
from cdfsl_jax.models.convnets import ResNet
from cdfsl_jax.pretrained import preprocessing
from cdfsl_jax.pretrained.family import Config, Conversion

TIMM_ARCHITECTURES = ("resnet18", "resnet50")


def timm(config: Config) -> Conversion:
    rules = (
        (r"block1\.(conv|bn)_stem", r"\g<1>1"),
        (r"block(\d)\.unit(\d+)", r"layer\1.\2"),
        ("conv_shortcut", "downsample.0"),
        ("bn_shortcut", "downsample.1"),
    )
    own = preprocessing.from_timm(config["pretrained_cfg"])
    network = backbones.ARCHITECTURES[config["architecture"]]
    return Conversion(network, rules, preprocessing=own, has_preprocessing_file=False)


def resnet(config: Config) -> Conversion:
    bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    widths = tuple(width // (4 if bottleneck else 1) for width in config["hidden_sizes"])
    unusual = config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck")
    plain = config.get("hidden_act", "relu") == "relu" and config["embedding_size"] == widths[0]
    require(plain and not unusual, "it is not laid out like ResNet v1.5.")
    rules = (
        (r"block1\.(conv|bn)_stem", r"embedder.embedder.\1"),
        (r"block(\d)\.unit", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers."),
        (r"(conv|bn)_shortcut", r"shortcut.\1"),
        (r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}"),
        (r"\.conv\.", ".convolution."),
        (r"\.bn\.", ".normalization."),
    )
    defaults = preprocessing.HALVES | {"size": {"shortest_edge": 384}, "crop_pct": 0.875}
    return Conversion(ResNet(widths, tuple(config["depths"]), bottleneck), rules, ("", "resnet."), defaults)
