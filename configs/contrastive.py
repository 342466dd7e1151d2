"""Source pretraining, then contrastive learning on source classes and pool clusters: the thesis's algorithm 4.

cdfsl train contrastive:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("contrastive", presets)
    defaults.add_pretraining(config, size)
    defaults.add_clustering(config, size)
    return config
