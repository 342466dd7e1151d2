"""Classifiers that label each query on its own: a `fit` on the support, then logits.

Targets are one-hot rows. A row of zeros leaves its example out, which is how cross-validation keeps one shape.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from cdfsl_jax.models.ops import unit

Support = Float[Array, "support dim"]
Targets = Float[Array, "support way"]
Queries = Float[Array, "query dim"]
Logits = Float[Array, "query way"]
Prototypes = Float[Array, "way dim"]

COSINE_SCALE = 10.0
RIDGE_ALPHA = 1.0
LOGISTIC_C = 10.0


class Linear(NamedTuple):
    weights: Float[Array, "way dim"]
    bias: Float[Array, "way"]


def prototypes(support: Support, targets: Targets) -> Prototypes:
    return (targets / jnp.maximum(targets.sum(0), 1)).T @ support


def centroid_logits(centres: Prototypes, queries: Queries) -> Logits:
    """Minus the squared distance, less a term that is equal for all classes."""
    origin = centres.mean(0)  # features far from zero would otherwise cancel in float32
    centres = centres - origin
    return 2 * (queries @ centres.T - centres @ origin) - jnp.sum(centres**2, -1)


def _cosines(queries: Queries, others: Float[Array, "n dim"]) -> Float[Array, "query n"]:
    return queries @ unit(others).T * jax.lax.rsqrt(jnp.maximum(jnp.sum(queries**2, -1, keepdims=True), 1e-24))


def cosine_logits(centres: Prototypes, queries: Queries) -> Logits:
    """SimpleShot (Wang et al., 2019)."""
    return COSINE_SCALE * _cosines(queries, centres)


def memorise(support: Support, targets: Targets) -> tuple[Support, Targets]:
    return support, targets


def matching_logits(examples: tuple[Support, Targets], queries: Queries) -> Logits:
    """Matching networks (Vinyals et al., 2016) without the LSTMs: a vote of the support, weighted by attention."""
    support, targets = examples
    return jnp.log(jnp.exp(COSINE_SCALE * _cosines(queries, support)) @ targets + 1e-30)


def linear_logits(model: Linear, queries: Queries) -> Logits:
    """For features of unit length."""
    return queries @ model.weights.T + model.bias


def _centred_gram(support: Support, targets: Targets) -> Float[Array, "support support"]:
    """Of the examples that are present. Solving on it costs the same for any length of feature."""
    gram, present = support @ support.T, targets.sum(1)
    to_mean = gram @ present / present.sum()
    return (gram - to_mean - to_mean[:, None] + to_mean @ present / present.sum()) * present * present[:, None]


def _from_dual(support: Support, targets: Targets, dual: Targets, bias: Float[Array, "way"]) -> Linear:
    share = targets.sum(1) / targets.sum()
    weights = (dual - share[:, None] * dual.sum(0)).T @ support
    return Linear(weights, bias - weights @ (share @ support))


def fit_ridge(support: Support, targets: Targets) -> Linear:
    """Least squares to the one-hot targets, with an intercept that is not penalised."""
    prior = targets.sum(0) / targets.sum()
    system = _centred_gram(support, targets) + RIDGE_ALPHA * jnp.eye(len(support))
    dual = jax.scipy.linalg.solve(system, targets - targets.sum(1, keepdims=True) * prior, assume_a="pos")
    return _from_dual(support, targets, dual, prior)


def fit_logistic(support: Support, targets: Targets) -> Linear:
    """Minimises C x cross-entropy + |W|^2 / 2 by Nesterov's method. W stays in the span of the support."""
    gram, present = _centred_gram(support, targets), targets.sum(1)
    smoothness = 1 + LOGISTIC_C * jnp.linalg.norm(gram) / 2
    momentum = (jnp.sqrt(smoothness) - 1) / (jnp.sqrt(smoothness) + 1)

    def descend(_: int, iterates: tuple) -> tuple:
        previous, (dual, bias) = iterates  # classes lie along the first axis, so that the long one vectorises
        errors = jax.nn.softmax(dual @ gram + bias[:, None], axis=0) * present - targets.T
        new = dual - (LOGISTIC_C * errors + dual) / smoothness, bias - errors.sum(1) / present.sum()
        return new, jax.tree.map(lambda now, before: now + momentum * (now - before), new, previous)

    start = jnp.zeros(targets.T.shape), jnp.zeros(targets.shape[1])
    steps = math.ceil(8 * math.sqrt(1 + LOGISTIC_C * len(support) / 8))
    (dual, bias), _ = jax.lax.fori_loop(0, steps, descend, (start, start))
    return _from_dual(support, targets, dual.T, bias)
