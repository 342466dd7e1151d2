"""Contrastive learning with clustering, on source images half of which take the pool's style.

cdfsl train stylize_contrastive:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults
from cdfsl_jax.objectives import Stylize


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("stylize_contrastive", presets)
    defaults.add_pretraining(config, size)
    defaults.add_decoder_training(config, size)
    defaults.add_clustering(config, size, Stylize())
    return config
