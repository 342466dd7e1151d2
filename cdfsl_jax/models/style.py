"""A feature map's style, as its channels' means and deviations. Equation numbers are the thesis's."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from cdfsl_jax.models.ops import Maps

Statistic = Float[Array, "batch 1 1 channels"]


def moments(x: Maps, unbiased: bool = False) -> tuple[Statistic, Statistic]:
    """Equations 6 and 5: mu and sigma over the positions. The AdaIN networks use the unbiased variance."""
    x = x.astype(jnp.float32)
    ddof = int(unbiased and x.shape[1] * x.shape[2] > 1)
    return x.mean((1, 2), keepdims=True), jnp.sqrt(x.var((1, 2), keepdims=True, ddof=ddof) + 1e-5)


def adain(content: Maps, style: Maps, partners: Int[Array, "batch"] | slice = slice(None)) -> Maps:
    """Equation 4: the content with the moments of `style[partners]`. Only the moments are gathered."""
    (mu, sigma), (style_mu, style_sigma) = moments(content, unbiased=True), moments(style, unbiased=True)
    return (style_sigma[partners] * (content - mu) / sigma + style_mu[partners]).astype(content.dtype)


def mix_styles(x: Maps, partners: Int[Array, "batch"], shares: Float[Array, "batch"]) -> Maps:
    """Equations 7 to 9: each image keeps `shares` of its own style and takes the rest from its partner."""
    mu, sigma = jax.lax.stop_gradient(moments(x))
    own = shares[:, None, None, None]
    mixed_mu = own * mu + (1 - own) * mu[partners]
    mixed_sigma = own * sigma + (1 - own) * sigma[partners]
    return (mixed_sigma * (x - mu) / sigma + mixed_mu).astype(x.dtype)


def draw_partners(key: Array, batch: int, episodes: int, between: bool) -> Int[Array, "batch"]:
    """A permutation within each episode of the batch, or from each episode to the next."""
    places = jax.random.permutation(key, jnp.arange(batch).reshape(episodes, -1), axis=1, independent=True)
    return (jnp.roll(places, 1, axis=0) if between else places).ravel()


def stylemix(key: Array, x: Maps, alpha: float, p: float, episodes: int = 1, between: bool = False) -> Maps:
    """Algorithm 1: with probability `p`, mixes every image's style by a share drawn from Beta(alpha, alpha)."""
    switch, pairing, sharing = jax.random.split(key, 3)
    shares = jax.random.beta(sharing, alpha, alpha, (len(x),))
    mixed = mix_styles(x, draw_partners(pairing, len(x), episodes, between), shares)
    return jnp.where(jax.random.bernoulli(switch, p), mixed, x)
