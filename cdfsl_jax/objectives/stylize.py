"""Source images in the style of the pool: the thesis's algorithm 3, and training the decoder that it needs."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from cdfsl_jax import parallel
from cdfsl_jax.data.augment import Images, resize
from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import POOL, SOURCE
from cdfsl_jax.errors import require, require_fraction, require_positive
from cdfsl_jax.models import style, stylizers
from cdfsl_jax.models.backbones import ModelSpec
from cdfsl_jax.objectives.base import Batch, Objective, Outcome, Setup, Step, Tree, View


def networks(model: ModelSpec, decoder: Tree, encoder: Tree) -> tuple[stylizers.Encode, stylizers.Decode]:
    """The stylizer held in the `decoder` objective's head and buffer."""
    if "vgg" in encoder:
        return (
            lambda images: stylizers.encode_vgg(encoder["vgg"], images.astype(model.dtype)),
            partial(stylizers.decode_vgg, decoder),
        )
    depth = len(encoder["params"])
    return partial(stylizers.encode_own, model, encoder, depth), partial(
        stylizers.decode_own, decoder, model.image_size
    )


@dataclasses.dataclass(frozen=True)
class Decoder(Objective):
    """Learns to invert the first blocks of the encoder, frozen as the stage finds them."""

    name = "decoder"

    batch: int = 16
    depth: int = 2  # blocks
    width: int = 32
    style_weight: float = 10.0
    pixel_weight: float = 20.0  # of reconstruction: a small encoder's features alone do not pin the pixels down

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, width=self.width)
        require(1 <= self.depth <= 3, f"depth must be 1, 2 or 3, not {self.depth}.")

    def views(self) -> tuple[View, ...]:
        return tuple(View(Shuffled(split, self.batch), encode=False) for split in (SOURCE, POOL))

    def init_head(self, key: Array, setup: Setup) -> Tree:
        return stylizers.init_decoder(key, setup.model, self.depth, self.width)

    def init_buffer(self, setup: Setup) -> Tree:
        blocks = [f"block{number + 1}" for number in range(self.depth)]
        return {kind: {name: tree[name] for name in blocks if name in tree} for kind, tree in setup.encoder.items()}

    def loss(self, step: Step) -> Outcome:
        encode, decode = networks(step.model, step.heads[self.name], step.buffers[self.name])
        content, styles = (step.batches[view].images for view in self.views())
        original, style_levels = encode(content)[-1], encode(styles)
        target = style.adain(original, style_levels[-1])
        layout = parallel.Interleaving((self.batch,) * 3)
        stylized, *copies = layout.split(decode(layout.join([target, original, style_levels[-1]])))
        levels = encode(stylized)
        terms = {
            "content": jnp.mean((levels[-1].astype(jnp.float32) - target) ** 2),
            "style": stylizers.style_loss(levels, style_levels),
            "pixels": jnp.mean((jnp.stack(copies) - jnp.stack([content, styles])) ** 2),
        }
        return Outcome(
            terms["content"] + self.style_weight * terms["style"] + self.pixel_weight * terms["pixels"], terms
        )


@dataclasses.dataclass(frozen=True)
class Stylize(Objective):
    """Has no loss: it restyles a share of the source images that the stage's other objectives see."""

    name = "stylize"
    needs = (Decoder.name,)

    share: float = 0.5
    coefficient: float = 1.0
    styles: int = 64  # pool images drawn a step

    def __post_init__(self) -> None:
        require_fraction(share=self.share, coefficient=self.coefficient)
        require_positive(styles=self.styles)

    def views(self) -> tuple[View, ...]:
        return (View(Shuffled(POOL, self.styles), encode=False),)

    def restyle(
        self,
        model: ModelSpec,
        heads: Tree,
        buffers: Tree,
        content: Images,
        styles: Images,
        partners: Int[Array, "batch"] | slice = slice(None),
    ) -> Images:
        """Each content image in the style of its row of `styles[partners]`."""
        encode, decode = networks(model, heads[Decoder.name], buffers[Decoder.name])
        original = encode(content)[-1]
        target = style.adain(original, encode(styles)[-1], partners)
        decoded = decode(self.coefficient * target + (1 - self.coefficient) * original)
        return jax.lax.stop_gradient(jnp.clip(resize(decoded, content.shape[1]), 0, 1))

    def edit(self, step: Step) -> Mapping[View, Batch]:
        edited = {}
        for number, (view, batch) in enumerate(step.batches.items()):
            if view.sampler.split == SOURCE and view.encode and round(self.share * len(batch.images)):
                order = jax.random.permutation(jax.random.fold_in(step.key, number), len(batch.images))
                edited[view] = batch._replace(images=self._restyle_first(step, batch.images, order))
        return edited

    def _restyle_first(self, step: Step, images: Images, order: Int[Array, "batch"]) -> Images:
        """Image `order[i]` takes style i, for the first share of the order."""
        restyle = partial(self.restyle, step.model, step.heads, step.buffers)
        styles, count = step.batches[self.views()[0]].images, round(self.share * len(images))
        if parallel.device_count() == 1:
            chosen = order[:count]
            return images.at[chosen].set(restyle(images[chosen], styles[:count], jnp.arange(count) % len(styles)))
        ranks = jnp.argsort(order)  # any of a device's images may be chosen, so it restyles all of them
        return jnp.where((ranks < count)[:, None, None, None], restyle(images, styles, ranks % len(styles)), images)

    def loss(self, step: Step) -> Outcome:
        return Outcome(jnp.zeros(()), {})

    def without_source(self) -> None:
        return None
