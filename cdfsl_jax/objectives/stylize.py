"""Source images in the style of the pool: the thesis's algorithm 3, and training the decoder that it needs."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from cdfsl_jax import parallel
from cdfsl_jax.data.augment import Images, plain
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import POOL, SOURCE
from cdfsl_jax.errors import require, require_fraction, require_positive
from cdfsl_jax.models import style, stylizers
from cdfsl_jax.models.stylizers import Partners
from cdfsl_jax.objectives.base import Batch, Finished, Objective, Outcome, Picture, Setup, Step, Tree, View
from cdfsl_jax.pretrained import adain_files

Networks = tuple[stylizers.Encode, stylizers.Decode]

_PICTURED = 10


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

    def networks(self, run: Step | Finished) -> Networks:
        return (
            partial(stylizers.encode_own, run.model, run.buffers[self.name], self.depth),
            partial(stylizers.decode_own, run.heads[self.name], run.model.image_size),
        )

    def loss(self, step: Step) -> Outcome:
        encode, decode = self.networks(step)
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
    size_field = "share"

    share: float = 0.5
    coefficient: float = 1.0
    styles: int = 64  # pool images drawn a step
    # pytorch-AdaIN's vgg_normalised.pth and decoder.pth, in place of a decoder that the run trains:
    vgg: str = ""
    decoder: str = ""

    def __post_init__(self) -> None:
        require_fraction(share=self.share, coefficient=self.coefficient)
        require_positive(styles=self.styles)
        require(bool(self.vgg) == bool(self.decoder), "Give stylizer.vgg and stylizer.decoder together.")

    def views(self) -> tuple[View, ...]:
        return (View(Shuffled(POOL, self.styles), encode=False),)

    @property
    def supplies(self) -> tuple[str, ...]:
        return (Decoder.name,) if self.vgg else ()

    def load_supplies(self) -> tuple[Tree, Tree]:
        if not self.vgg:
            return {}, {}
        vgg, decoder = adain_files.load(self.vgg, self.decoder)
        return {Decoder.name: decoder}, {Decoder.name: {"vgg": vgg}}

    def networks(self, run: Step | Finished) -> Networks:
        if not self.vgg:
            return cast(Decoder, run.objectives[Decoder.name]).networks(run)
        return (
            lambda images: stylizers.encode_vgg(run.buffers[Decoder.name]["vgg"], images.astype(run.model.dtype)),
            partial(stylizers.decode_vgg, run.heads[Decoder.name]),
        )

    def restyle(
        self, run: Step | Finished, content: Images, styles: Images, partners: Partners = slice(None)
    ) -> Images:
        restyled = stylizers.stylize(*self.networks(run), content, styles, self.coefficient, partners)
        return jax.lax.stop_gradient(restyled)

    def edit(self, step: Step) -> Mapping[View, Batch]:
        edited = {}
        for number, (view, batch) in enumerate(step.batches.items()):
            if view.sampler.split == SOURCE and view.encode and round(self.share * len(batch.images)):
                order = jax.random.permutation(jax.random.fold_in(step.key, number), len(batch.images))
                edited[view] = batch._replace(images=self._restyle_first(step, batch.images, order))
        return edited

    def _restyle_first(self, step: Step, images: Images, order: Int[Array, "batch"]) -> Images:
        """Image `order[i]` takes style i, for the first share of the order."""
        restyle = partial(self.restyle, step)
        styles, count = step.batches[self.views()[0]].images, round(self.share * len(images))
        if parallel.device_count() == 1:
            chosen = order[:count]
            return images.at[chosen].set(restyle(images[chosen], styles[:count], jnp.arange(count) % len(styles)))
        ranks = jnp.argsort(order)  # any of a device's images may be chosen, so it restyles all of them
        return jnp.where((ranks < count)[:, None, None, None], restyle(images, styles, ranks % len(styles)), images)

    def loss(self, step: Step) -> Outcome:
        return Outcome(jnp.zeros(()), {})

    def pictures(self, finished: Finished) -> Mapping[str, Picture]:
        def spread_over(images: ImageSet) -> Images:
            pixels = images.take(np.linspace(0, len(images) - 1, _PICTURED).astype(int))
            return plain(jnp.asarray(pixels), finished.model.image_size)

        def restyle(heads: Tree, buffers: Tree, content: Images, styles: Images) -> Images:
            return self.restyle(finished._replace(heads=heads, buffers=buffers), content, styles)

        content, styles = (spread_over(finished.data[split]) for split in (SOURCE, POOL))
        rows = jnp.stack([content, styles, jax.jit(restyle)(finished.heads, finished.buffers, content, styles)])
        caption = "Top: source images. Middle: pool images. Bottom: the top row in the middle row's style."
        return {"stylized.png": Picture("Stylized samples", caption, rows)}

    def notes(self) -> Mapping[str, str]:
        return {"stylizer": "pretrained VGG" if self.vgg else "trained in the run"}

    def without_source(self) -> None:
        return None
