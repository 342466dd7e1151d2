"""Class loss on the source with SimCLR on the pool (Chen et al., 2020).

cdfsl train best:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults
from cdfsl_jax.objectives import SimClr, Supervised
from cdfsl_jax.training.optimizer import Optimizer


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("best", presets)
    objectives = [Supervised(batch=size.batch // 2), SimClr(batch=size.batch // 4)]
    defaults.add_stage(config, "pretrain", size.steps, objectives, Optimizer())
    return config
