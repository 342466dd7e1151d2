"""A published model's preprocessing, as the input fields of a `ModelSpec`."""

from typing import Any

import numpy as np

from cdfsl_jax.errors import require, require_known
from cdfsl_jax.pretrained.family import Config

NEAREST, LANCZOS, BILINEAR, BICUBIC = range(4)  # Pillow's numbers, which the files use
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic")

# The defaults of transformers' image processors.
HALVES = {"image_mean": 0.5, "image_std": 0.5, "resample": BICUBIC, "size": {"height": 224, "width": 224}}
IMAGENET = HALVES | {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "resample": BICUBIC,
    "size": {"shortest_edge": 224},
    "crop_size": 224,
    "do_center_crop": True,
}
_UNCROPPED_FROM = 384  # a processor with `crop_pct` ignores it from this size up


def from_timm(own: Config) -> Config:
    size = own["input_size"][-1]
    require_known("interpolation", own["interpolation"], _INTERPOLATIONS)
    return {
        "image_mean": own["mean"],
        "image_std": own["std"],
        "resample": _INTERPOLATIONS.index(own["interpolation"]),
        "size": int(size / own["crop_pct"]),
        "crop_size": size,
        "do_center_crop": True,
    }


def input_fields(file: Config) -> dict[str, Any]:
    """The published crop is kept as the `zoom` of the "centre" framing."""
    resized = size = _side(file["size"])
    if file.get("do_center_crop"):
        size = _side(file["crop_size"])
    elif file.get("crop_pct") and size < _UNCROPPED_FROM:
        resized = int(size / file["crop_pct"])
    scale = 255 * file.get("rescale_factor", 1 / 255) if file.get("do_rescale", True) else 255
    mean, std = (file["image_mean"], file["image_std"]) if file.get("do_normalize", True) else (0, 1)
    require(file["resample"] in range(len(_INTERPOLATIONS)), f"its resampling filter {file['resample']} is unknown.")
    return {
        "image_size": size,
        "zoom": max(resized / size, 1.0),
        "interpolation": _INTERPOLATIONS[file["resample"]],
        "mean": tuple((np.broadcast_to(mean, 3) / scale).tolist()),
        "std": tuple((np.broadcast_to(std, 3) / scale).tolist()),
    }


def _side(size: int | Config) -> int:
    sides = {size} if isinstance(size, int) else {side for side in size.values() if side}
    require(len(sides) == 1, f"its input, {size}, is not a square.")
    return sides.pop()
