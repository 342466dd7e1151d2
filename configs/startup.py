"""STARTUP (Phoo and Hariharan, 2021): class loss, a fixed source teacher's predictions on the pool, and SimCLR.

cdfsl train startup:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults
from cdfsl_jax.objectives import Distillation, SimClr, Supervised
from cdfsl_jax.training.optimizer import Optimizer


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("startup", presets)
    defaults.add_pretraining(config, size)
    teacher = Distillation(batch=size.batch // 4, decay=1.0, temperature=1.0, ramp=False)
    objectives = [Supervised(batch=size.batch // 2), teacher, SimClr(batch=size.batch // 4)]
    defaults.add_stage(config, "adapt", size.adaptation_steps, objectives, Optimizer(learning_rate=0.03))
    return config
