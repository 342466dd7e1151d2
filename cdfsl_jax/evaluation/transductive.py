"""Classifiers that use all of a task's queries together. Each returns log-probabilities, up to a constant a row."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cdfsl_jax.evaluation.inductive import COSINE_SCALE, Logits, Prototypes, Queries, Support, Targets, prototypes
from cdfsl_jax.models.ops import squared_distances, unit

Examples = tuple[Support, Targets]


def _rectified(support: Support, targets: Targets, queries: Queries) -> Prototypes:
    """Prototypes of the support and the pseudo-labelled queries, after moving the queries to the support's mean."""
    rows = jnp.concatenate([support, queries + support.mean(0) - queries.mean(0)])
    cosines = rows @ unit(prototypes(support, targets)).T / jnp.maximum(jnp.linalg.norm(rows, axis=1)[:, None], 1e-12)
    guesses = jax.nn.one_hot(cosines[len(support) :].argmax(1), targets.shape[1])
    weights = jnp.concatenate([targets, guesses]) * jnp.exp(cosines)
    return (weights / weights.sum(0)).T @ rows


def bd_cspn(examples: Examples, queries: Queries) -> Logits:
    """Prototype rectification (Liu et al., 2020), for features of unit length."""
    return COSINE_SCALE * queries @ unit(_rectified(*examples, queries)).T


def laplacian_shot(examples: Examples, queries: Queries, neighbours: int = 2, weight: float = 0.7) -> Logits:
    """Near a prototype, and like one's nearest queries (Ziko et al., 2020)."""
    unary = -squared_distances(queries, _rectified(*examples, queries))
    remaining = jnp.where(jnp.eye(len(queries), dtype=bool), -jnp.inf, queries @ queries.T)
    nearest = jax.lax.top_k(remaining, min(neighbours, len(queries) - 1))[1]
    return jax.lax.fori_loop(0, 20, lambda _, logits: unary + weight * jax.nn.softmax(logits)[nearest].sum(1), unary)


def tim(examples: Examples, queries: Queries, steps: int = 50, learning_rate: float = 1e-3) -> Logits:
    """Tunes the prototypes with Adam to maximise the queries' mutual information (Boudiaf et al., 2020)."""
    support, targets = examples
    rows, adam = jnp.concatenate([support, queries]), optax.adam(learning_rate)

    def loss(centres: Prototypes) -> Array:
        log_p = jax.nn.log_softmax(COSINE_SCALE * rows @ unit(centres).T)
        log_support, log_query = log_p[: len(support)], log_p[len(support) :]
        marginal = jnp.exp(log_query).mean(0)
        conditional_entropy = -jnp.sum(jnp.exp(log_query) * log_query, 1).mean()
        return -jnp.sum(targets * log_support, 1).mean() + marginal @ jnp.log(marginal) + 0.1 * conditional_entropy

    def descend(_: int, carry: tuple) -> tuple:
        centres, state = carry
        updates, state = adam.update(jax.grad(loss)(centres), state)
        return centres + updates, state

    start = prototypes(support, targets)
    return COSINE_SCALE * queries @ unit(jax.lax.fori_loop(0, steps, descend, (start, adam.init(start)))[0]).T


def power_transform(features: Queries) -> Queries:
    return unit(jnp.sign(features) * jnp.sqrt(jnp.abs(features)))


def pt_map(examples: Examples, queries: Queries, steps: int = 10, rate: float = 0.2, sharpness: float = 10.0) -> Logits:
    """Moves the prototypes toward a balanced assignment of the power-transformed queries (Hu et al., 2021)."""
    support, targets = examples
    rows = jnp.concatenate([support, queries])
    gram, way = rows @ rows.T, targets.shape[1]

    def assign(mixture: Array) -> Array:
        """Sinkhorn's scaling, for prototypes given as mixtures of the rows: (way, query)."""
        products = mixture @ gram
        closeness = 2 * products[:, len(support) :] - jnp.sum(products * mixture, 1, keepdims=True)
        kernel = jax.nn.softmax(sharpness * closeness, axis=0)

        def by_query(scale: Array) -> Array:
            return kernel * scale / jnp.sum(kernel * scale, 0)

        def balance(_: int, scale: Array) -> Array:
            return scale * (len(queries) / way) / by_query(scale).sum(1, keepdims=True)

        return by_query(jax.lax.fori_loop(0, 30, balance, jnp.ones((way, 1))))

    def mean_of(query_weights: Array) -> Array:
        weights = jnp.concatenate([targets.T, query_weights], 1)
        return weights / weights.sum(1, keepdims=True)

    start = mean_of(jnp.zeros((way, len(queries))))
    mixture = jax.lax.fori_loop(0, steps, lambda _, old: old + rate * (mean_of(assign(old)) - old), start)
    return jnp.log(assign(mixture).T + 1e-30)
