"""Classification of the source alone: the papers' baseline.

cdfsl train backbone:folders --config.data.source=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("backbone", presets)
    defaults.add_pretraining(config, size)
    return config
