"""DINOv2's vision transformer (Oquab et al., 2023), in four blocks like every other backbone."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cdfsl_jax.models.ops import Maps

Tokens = Float[Array, "batch tokens width"]
ClassToken = Float[Array, "batch width"]

PATCH = 14
_TRAINED_GRID = 37
_HEAD_WIDTH = 64


def _layer_norm(x: Tokens, name: str) -> Tokens:
    return nn.LayerNorm(1e-6, dtype=x.dtype, use_fast_variance=False, name=name)(x)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width = x.shape[-1]

        def dense(name: str, inputs: Tokens, outputs: int = width) -> Tokens:
            return nn.Dense(outputs, dtype=x.dtype, name=name)(inputs)

        def scaled(name: str, update: Tokens) -> Tokens:
            return self.param(name, nn.initializers.ones, (width,)).astype(x.dtype) * update

        y = _layer_norm(x, "norm1")
        q, k, v = (dense(name, y).reshape(*x.shape[:2], -1, _HEAD_WIDTH) for name in ("query", "key", "value"))
        x = x + scaled("scale1", dense("out", nn.dot_product_attention(q, k, v).reshape(x.shape)))
        y = nn.gelu(dense("fc1", _layer_norm(x, "norm2"), 4 * width), approximate=False)
        return x + scaled("scale2", dense("fc2", y))


class TransformerBlock(nn.Module):
    """A quarter of the layers. The patch tokens travel as a feature map, with the class token beside it."""

    width: int
    layers: int
    last: bool

    @nn.compact
    def __call__(self, maps: Maps, token: ClassToken | None) -> tuple[Maps, ClassToken]:
        if token is None:
            maps, token = self._embed(maps)
        x = jnp.concatenate([token[:, None], maps.reshape(len(maps), -1, self.width)], 1)
        for index in range(self.layers):
            x = Layer(name=f"layer{index}")(x)
        x = _layer_norm(x, "norm") if self.last else x
        return x[:, 1:].reshape(maps.shape), x[:, 0]

    def _embed(self, images: Maps) -> tuple[Maps, ClassToken]:
        batch, grid, init = len(images), images.shape[1] // PATCH, nn.initializers.normal(0.02)
        patches = images[:, : grid * PATCH, : grid * PATCH].reshape(batch, grid, PATCH, grid, PATCH, 3).swapaxes(2, 3)
        maps = nn.Dense(self.width, dtype=images.dtype, name="patches")(patches.reshape(batch, grid, grid, -1))
        positions = self.param("positions", init, (1 + _TRAINED_GRID**2, self.width))
        weights = _bicubic(_TRAINED_GRID, grid)
        spatial = jnp.einsum(
            "yh,xw,hwc->yxc", weights, weights, positions[1:].reshape(_TRAINED_GRID, _TRAINED_GRID, -1)
        )
        token = self.param("class_token", init, (self.width,)) + positions[0]
        return maps + spatial.astype(maps.dtype), jnp.tile(token.astype(maps.dtype), (batch, 1))


def _bicubic(source: int, target: int) -> Float[np.ndarray, "target source"]:
    """PyTorch's bicubic weights: a = -0.75, no antialiasing, edges repeated. JAX's own use a = -0.5."""
    taps, a = np.arange(-2, source + 2), -0.75
    d = np.abs((np.arange(target)[:, None] + 0.5) * source / target - 0.5 - taps)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (d < 2) * a * (((d - 5) * d + 8) * d - 4))
    return (weights @ np.eye(source)[taps.clip(0, source - 1)]).astype(np.float32)
