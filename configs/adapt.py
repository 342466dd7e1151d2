"""A pretrained encoder, read through features that are fitted to the neighbours in an unlabelled pool. No training.

cdfsl adapt facebook/dinov2-small DIR --workdir runs/mine
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults


def get_config(presets: str = "") -> ConfigDict:
    config, _ = defaults.base_config("adapt", presets)
    config.model.pretrained = "facebook/dinov2-small"
    config.adapted = {"method": "neighbours"}
    config.eval.classifiers = ("adapted-cued",)
    return config
