"""What the classifiers that finish the encoder's pass within each task share."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from cdfsl_jax.features.readouts import FrozenEncoder
from cdfsl_jax.models import backbones
from cdfsl_jax.models.network import BLOCKS, Activation


class OnMaps(struct.PyTreeNode):
    encoder: FrozenEncoder
    block: int = struct.field(pytree_node=False)  # after which the maps were read

    def prepare(self, items: Activation) -> Activation:
        return items

    def finish(self, support: dict[str, Array], queries: Activation, hook: backbones.Hook) -> Activation:
        """The last block's output for the support and then the queries."""
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), Activation(**support), queries)
        both = both._replace(maps=hook(self.block, both.maps))
        later = backbones.run(self.encoder.model, self.encoder.variables, both, BLOCKS[self.block :], hook)
        return later[-1] if later else both


def storable(x: Activation) -> dict[str, Array]:
    return {name: part for name, part in x._asdict().items() if part is not None}
