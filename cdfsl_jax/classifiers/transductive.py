"""What the classifiers that use all of a task's queries together share."""

import dataclasses

from jax import Array

from cdfsl_jax.classifiers.base import Classifier, Queries, State, Support, Targets
from cdfsl_jax.errors import require_positive
from cdfsl_jax.models.ops import unit


@dataclasses.dataclass(frozen=True)
class Transductive(Classifier):
    """Nothing can be fitted before the queries come, so the state is the support. Features have unit length."""

    transductive = True

    def __post_init__(self) -> None:
        require_positive(**self.settings)

    def prepare(self, items: Queries) -> Queries:
        return unit(items)

    def fit(self, key: Array, support: Support, targets: Targets) -> State:
        return {"support": support, "targets": targets}
