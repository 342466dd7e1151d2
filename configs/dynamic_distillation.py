"""Dynamic Distillation (Islam et al., 2021): class loss, and an averaged teacher's sharpened predictions on the pool.

cdfsl train dynamic_distillation:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults
from cdfsl_jax.objectives import Distillation, Supervised
from cdfsl_jax.training.optimizer import Optimizer


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("dynamic_distillation", presets)
    defaults.add_pretraining(config, size)
    objectives = [Supervised(batch=size.batch // 2), Distillation(batch=size.batch // 2)]
    defaults.add_stage(config, "adapt", size.adaptation_steps, objectives, Optimizer(learning_rate=0.01))
    return config
