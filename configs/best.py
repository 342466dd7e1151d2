"""Our recipe: class loss and SimCLR on views that suit the pool, with Muon, read through adapted features.

cdfsl train best:folders --config.data.source=DIR --config.data.unlabelled=DIR --config.data.test=DIR
"""

from ml_collections import ConfigDict

from cdfsl_jax.config import defaults
from cdfsl_jax.objectives import SimClr, Supervised
from cdfsl_jax.training.optimizer import Optimizer


def get_config(presets: str = "") -> ConfigDict:
    config, size = defaults.base_config("best", presets)
    objectives = [Supervised(batch=size.batch // 2, hidden=512), SimClr(batch=size.batch // 4)]
    rate = 0.01 if size.model.backbone == "conv4" else 0.004
    defaults.add_stage(config, "pretrain", size.steps, objectives, Optimizer("muon", rate, weight_decay=0.1))
    # Shape carries from photos to drawings; colour and texture do not.
    config.augment.weak.update(min_area=0.5, grey=0.3, outline=0.2)
    config.augment.strong.update(min_area=0.45, tilt=0.2, outline=0.25, invert=0.15)
    config.as_given.augment = config.augment.to_dict()  # so that a file that builds on this one wins too
    # Among photographs, such as of leaves, colour and texture tell the classes apart. SimCLR must still not be
    # able to pair two views by their colour cast or layout alone.
    kept = {"grey": 0.0, "outline": 0.0}
    strong = kept | {"invert": 0.0, "hue": 0.05, "blur": 0.0}
    config.for_photographs = {
        "augment": {"weak": kept, "strong": strong},
        "stages": {"pretrain": {"objectives": {"simclr": {"symmetries": True}}}},
    }
    config.eval.classifiers = ("adapted-cued", "centroid")
    return config
