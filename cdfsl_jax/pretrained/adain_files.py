"""pytorch-AdaIN's `vgg_normalised.pth` and `decoder.pth`."""

import itertools
from collections.abc import Sequence
from typing import Any

from cdfsl_jax.errors import require
from cdfsl_jax.models import stylizers
from cdfsl_jax.models.stylizers import Convs
from cdfsl_jax.pretrained import torch_file

# Each convolution's place in the file's nn.Sequential.
_VGG_PLACES = (0, 2, 5, 9, 12, 16, 19, 22, 25, 29)
_DECODER_PLACES = (1, 5, 8, 11, 14, 18, 21, 25, 28)


def load(vgg: str, decoder: str) -> tuple[Convs, Convs]:
    return (
        _convs(vgg, "vgg_normalised.pth", _VGG_PLACES, stylizers.VGG_ENCODER_WIDTHS),
        _convs(decoder, "decoder.pth", _DECODER_PLACES, stylizers.VGG_DECODER_WIDTHS),
    )


def _convs(path: str, usual_name: str, places: Sequence[int], widths: Sequence[int]) -> Convs:
    weights, convs = torch_file.load(path), dict[str, Any]()
    for index, (place, (inputs, outputs)) in enumerate(zip(places, itertools.pairwise(widths), strict=True)):
        size = 3 if place else 1
        for key, shape in ((f"{place}.weight", (outputs, inputs, size, size)), (f"{place}.bias", (outputs,))):
            fits = key in weights and weights[key].shape == shape
            require(fits, f"{path} is not laid out like {usual_name}, whose {key} has shape {shape}.")
        convs[f"conv{index}"] = {
            "kernel": weights[f"{place}.weight"].transpose(2, 3, 1, 0),
            "bias": weights[f"{place}.bias"],
        }
    return convs
