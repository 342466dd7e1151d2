"""Source pretraining, then adversarial adaptation to the pool (Tzeng et al., 2017).

cdfsl train adda:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults
from cdfsl_jax.objectives import Adda
from cdfsl_jax.training.optimizer import Optimizer


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("adda", presets)
    defaults.add_pretraining(config, size)
    optimizer = Optimizer(
        "adam", 1e-5, head_rate=100.0, momentum=0.5, weight_decay=0.0, schedule="constant", warmup=0.0
    )
    defaults.add_stage(config, "adapt", size.adaptation_steps // 2, [Adda(batch=size.batch // 2)], optimizer)
    return config
