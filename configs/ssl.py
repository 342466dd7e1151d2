"""The paper's method (algorithm 2): class loss with rotation prediction on both domains, then episodic training.

cdfsl train ssl:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults
from cdfsl_jax.objectives import ProtoNet, Rotation, Supervised
from cdfsl_jax.training.optimizer import Optimizer


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("ssl", presets)
    objectives = [Supervised(batch=size.batch // 2), Rotation(batch=size.batch // 4)]
    defaults.add_stage(config, "pretrain", size.steps, objectives, Optimizer())
    defaults.add_stage(config, "episodic", size.episodes, [ProtoNet()], defaults.EPISODIC, batch_norm="frozen")
    return config
