"""Each objective's loss against its equation, written out in NumPy."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from cdfsl_jax.models import backbones, stylizers
from cdfsl_jax.models.backbones import ModelSpec
from cdfsl_jax.objectives import (
    Adda,
    Contrastive,
    Decoder,
    Distillation,
    ProtoNet,
    Rotation,
    SimClr,
    Stylize,
    Supervised,
)
from cdfsl_jax.objectives.base import Batch, Setup, Step
from cdfsl_jax.training.optimizer import Optimizer
from tests.support import unit

MODEL, DIM, CLASSES, POOL = ModelSpec("conv4", 0.125, 16), 8, 3, 7


def make_step(*objectives):
    """Random images and features for the objectives' views."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    encoder, heads, buffers, batches, features = jax.jit(backbones.init, static_argnums=0)(MODEL, key), {}, {}, {}, {}
    for objective in objectives:
        setup = Setup(MODEL, encoder, heads, CLASSES, POOL)
        heads[objective.name] = jax.jit(partial(objective.init_head, setup=setup))(key)
        buffers[objective.name] = objective.init_buffer(setup)
        for view in objective.views():
            size = view.sampler.size
            turns = rng.integers(0, 4, size) if view.turns is None else np.full(size, view.turns)
            images = jax.numpy.asarray(rng.random((size, 16, 16, 3), np.float32))
            batches[view] = Batch(images, np.arange(size) % POOL, np.arange(size) % CLASSES, turns)
            features[view] = rng.normal(size=(size, DIM)).astype(np.float32)
    return Step(MODEL, encoder, heads, buffers, key, 0.25, batches, {}, features, {o.name: o for o in objectives})


def outcome(objective, step):
    return jax.jit(lambda: objective.loss(step))()


def mlp(head, x):
    *hidden, last = (jax.tree.map(np.asarray, head[name]) for name in sorted(head))
    for layer in hidden:
        x = x @ layer["kernel"]
        x = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) + layer["shift"] if "shift" in layer else x + layer["bias"]
        x = np.maximum(x, 0)
    return x @ last["kernel"] + last["bias"]


def cross_entropy(logits, labels):
    return -np.mean([log_softmax(row)[label] for row, label in zip(logits, labels, strict=True)])


def encoded(step, view):
    return np.asarray(jax.jit(backbones.features, static_argnums=0)(MODEL, step.encoder, step.batches[view].images))


@pytest.mark.parametrize(("rotations", "views"), [("none", 1), ("all", 4)])
def test_supervised(rotations, views):
    objective = Supervised(batch=5, rotations=rotations)
    step = make_step(objective)
    losses = [
        cross_entropy(mlp(step.heads["supervised"], step.features[v]), step.batches[v].labels)
        for v in objective.views()
    ]
    assert len(losses) == views
    assert outcome(objective, step).loss == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize(("rotations", "views"), [("one", 2), ("all", 8)])
def test_rotation_is_the_mean_over_domains(rotations, views):
    objective = Rotation(batch=5, rotations=rotations)
    step = make_step(objective)
    losses = [
        cross_entropy(mlp(step.heads["rotation"], step.features[v]), step.batches[v].turns) for v in objective.views()
    ]
    assert len(losses) == views
    assert outcome(objective, step).loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_protonet_trains_on_one_and_five_shot_tasks():
    objective = ProtoNet(way=3, query=2, episodes=2)
    step = make_step(objective)
    losses = [
        -log_softmax([-np.sum((query - other[:shot].mean(0)) ** 2) / (0.1 * DIM) for other in episode])[label]
        for episode in step.features[objective.views()[0]].reshape(2, 3, 7, DIM)
        for shot in (1, 5)
        for label, own in enumerate(episode)
        for query in own[5:]
    ]
    assert outcome(objective, step).loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_unified_contrastive_loss_and_memory():
    objective, memory = (
        Contrastive(batch=4),
        unit(np.random.default_rng(1).normal(size=(CLASSES + POOL, DIM))).astype(np.float32),
    )
    clusters = np.array([0, 1, 0, 2, 1, 1, 3])  # two clusters and two outliers
    step = make_step(objective)._replace(
        buffers={"contrastive": {"memory": jax.numpy.asarray(memory), "clusters": clusters}}
    )
    source, pool = (unit(step.features[view]) for view in objective.views())
    centres = np.array([*memory[:CLASSES], *(memory[CLASSES:][clusters == k].mean(0) for k in range(4))])
    expected = cross_entropy(np.concatenate([source, pool]) @ centres.T / 0.05, [0, 1, 2, 0, *(CLASSES + clusters[:4])])
    found = outcome(objective, step)
    assert found.loss == pytest.approx(expected, rel=1e-4)
    memory[:7] = unit(0.2 * memory[:7] + 0.8 * np.array([(source[0] + source[3]) / 2, source[1], source[2], *pool]))
    np.testing.assert_allclose(found.buffer["memory"], memory, atol=1e-5)


def test_adda_trains_each_side_on_its_own_loss():
    objective = Adda(batch=4, hidden=6)
    step, (source, pool) = make_step(objective), objective.views()
    head, real, fake = step.heads["adda"], encoded(step, source), step.features[pool]

    def telling(head):
        return cross_entropy(mlp(head, np.concatenate([real, fake])), [0] * 4 + [1] * 4)

    def fooling(fake):
        return cross_entropy(mlp(head, fake), [0] * 4)

    def loss(head, fake):
        return objective.loss(step._replace(heads={"adda": head}, features={pool: fake})).loss

    value, (by_head, by_features) = jax.jit(jax.value_and_grad(loss, (0, 1)))(head, fake)
    assert value == pytest.approx(telling(head) + fooling(fake), rel=1e-5)
    nudged = head | {"layer2": head["layer2"] | {"bias": head["layer2"]["bias"] + np.array([1e-3, 0])}}
    assert by_head["layer2"]["bias"][0] == pytest.approx((telling(nudged) - telling(head)) / 1e-3, abs=2e-3)
    assert by_features.sum() == pytest.approx(
        (fooling(fake.astype(float) + 1e-6) - fooling(fake.astype(float))) / 1e-6, rel=1e-2
    )


def test_simclr():
    objective = SimClr(batch=4, hidden=16, projection=5)
    step = make_step(objective)
    z = unit(mlp(step.heads["simclr"], np.concatenate([step.features[view] for view in objective.views()])))
    exp = np.exp(z @ z.T / objective.temperature)
    expected = np.mean([-np.log(exp[i, (i + 4) % 8] / (exp[i].sum() - exp[i, i])) for i in range(8)])
    assert outcome(objective, step).loss == pytest.approx(expected, rel=1e-4)


def test_distillation_and_its_averaged_teacher():
    objective = Distillation(batch=4)
    step, (weak, strong) = make_step(Supervised(batch=2), objective), objective.views()
    teacher = step.heads["supervised"]
    student = jax.tree.map(lambda weight: weight + 1, teacher)
    found = outcome(objective, step._replace(heads={"supervised": student}))
    targets = softmax(mlp(teacher, encoded(step, weak)) / 0.1, -1)
    expected = -(targets * log_softmax(mlp(student, step.features[strong]), -1)).sum(-1).mean()
    assert found.loss == pytest.approx((1 - np.cos(np.pi / 4)) / 2 * expected, rel=1e-4)
    np.testing.assert_allclose(found.buffer["head"]["layer0"]["kernel"], teacher["layer0"]["kernel"] + 0.01, atol=1e-6)


def test_style_loss():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 4, 4, 2))
    sigma_a, sigma_b = (np.sqrt(x.var((1, 2), ddof=1) + 1e-5) for x in (a, b))
    expected = np.mean((a.mean((1, 2)) - b.mean((1, 2))) ** 2) + np.mean((sigma_a - sigma_b) ** 2)
    assert stylizers.style_loss([a, a], [b, b]) == pytest.approx(2 * expected, rel=1e-4)


@pytest.mark.parametrize("coefficient", [0.0, 1.0])
def test_stylize_replaces_its_share_of_the_source_and_keeps_the_labels(coefficient):
    supervised, objective = Supervised(batch=6), Stylize(styles=2, coefficient=coefficient)
    step, (view,) = make_step(Decoder(batch=1, depth=1, width=4), supervised, objective), supervised.views()
    encode, decode = objective.networks(step)
    before = step.batches[view]
    edited, copies = jax.jit(lambda: (objective.edit(step)[view], decode(encode(before.images)[-1]).clip(0, 1)))()
    changed = np.asarray(edited.images != before.images).any((1, 2, 3))
    assert changed.sum() == 3
    assert (edited.labels == before.labels).all()
    assert np.allclose(edited.images[changed], copies[changed], atol=1e-4) == (coefficient == 0)


def test_decoder_loss_is_content_plus_style_plus_reconstruction():
    objective = Decoder(batch=2, depth=1, width=4, style_weight=3.0, pixel_weight=7.0)
    step = make_step(objective)
    encode, decode = (jax.jit(network) for network in objective.networks(step))
    content, styles = (step.batches[view].images for view in objective.views())

    def moments(x):
        return np.mean(x, (1, 2), keepdims=True), np.sqrt(np.var(x, (1, 2), ddof=1, keepdims=True) + 1e-5)

    original, wanted = np.asarray(encode(content)[-1]), [np.asarray(level) for level in encode(styles)]
    (mu, sigma), (style_mu, style_sigma) = moments(original), moments(wanted[-1])
    target = style_sigma * (original - mu) / sigma + style_mu
    found = [np.asarray(level) for level in encode(decode(target))]
    pairs = [pair for a, b in zip(found, wanted, strict=True) for pair in zip(moments(a), moments(b), strict=True)]
    pixels = np.mean((decode(original) - content) ** 2) / 2 + np.mean((decode(wanted[-1]) - styles) ** 2) / 2
    expected = np.mean((found[-1] - target) ** 2) + 3 * sum(np.mean((a - b) ** 2) for a, b in pairs) + 7 * pixels
    assert outcome(objective, step).loss == pytest.approx(float(expected), rel=1e-4)


def test_schedules():
    assert Optimizer(learning_rate=2, warmup=0.1).rate(0.05) == pytest.approx((1 + np.cos(0.05 * np.pi)) / 2)
    assert Optimizer(learning_rate=2).rate(0.5) == pytest.approx(1)
    assert Optimizer(learning_rate=1, schedule="step", drop_every=0.4, drop=0.1).rate(0.9) == pytest.approx(0.01)


def test_sgd_is_nesterov_with_decay_and_a_rate_for_heads():
    optimizer = Optimizer(head_rate=2, weight_decay=0.1)
    weights = {"encoder": np.ones(1), "heads": np.ones(1)}
    updated, _ = optimizer.update(weights, weights, optimizer.direction().init(weights), 0.5)
    assert (updated["encoder"][0], updated["heads"][0]) == pytest.approx((1 - 0.5 * 1.9 * 1.1, 1 - 1.9 * 1.1), abs=1e-6)
