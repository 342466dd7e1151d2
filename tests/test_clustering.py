import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.metrics import adjusted_rand_score

from cdfsl_jax.clustering import jaccard, neighbours, pseudo_labels
from cdfsl_jax.clustering.pseudo_labels import NO_THRESHOLD, Dbscan
from cdfsl_jax.objectives import Contrastive
from tests.support import unit


def blobs(seed, spread, count=300):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 10, count)
    return unit(rng.normal(size=(10, 16))[labels] + spread * rng.normal(size=(count, 16))).astype(np.float32), labels


def dense_jaccard(x, k1=30, k2=6):
    squared = cdist(x, x, "sqeuclidean")
    rank = np.argsort(squared, 1)

    def reciprocal(i, k):
        return {j for j in rank[i, :k] if i in rank[j, :k]}

    halves, v = [reciprocal(i, k1 // 2 + 1) for i in range(len(x))], np.zeros_like(squared)
    for i in range(len(x)):
        own = reciprocal(i, k1)
        members = list(own.union(*(halves[j] for j in own if 3 * len(halves[j] & own) > 2 * len(halves[j]))))
        v[i, members] = np.exp(-squared[i, members]) / np.exp(-squared[i, members]).sum()
    v = v[rank[:, :k2]].mean(1)
    s = np.array([np.minimum(row, v).sum(1) for row in v])
    return np.maximum(1 - s / (2 - s), 0)


def reliable_by_sets(tight, usual, loose):
    def group(labels, i):
        return set(np.flatnonzero(labels == labels[i])) if labels[i] >= 0 else {i}

    def iou(other, i):
        return len(group(usual, i) & group(other, i)) / len(group(usual, i) | group(other, i))

    clusters = [np.flatnonzero(usual == label) for label in range(usual.max() + 1)]
    independence = [max(iou(loose, i) for i in members) for members in clusters]
    threshold, labels = sorted(independence)[int(0.1 * (len(clusters) - 1))], -1 - np.arange(len(usual))
    for label, members in enumerate(clusters):
        compactness = np.array([iou(tight, i) for i in members])
        if independence[label] >= threshold:
            labels[members[compactness == compactness.max()]] = label
    return labels


def test_neighbours_are_exact_across_blocks(monkeypatch):
    monkeypatch.setattr(neighbours, "_SCORES_ON_CPU", 1)
    x, _ = blobs(0, 0.5)
    np.testing.assert_array_equal(neighbours.nearest(x, 8), np.argsort(cdist(x, x), 1)[:, :8])


@pytest.mark.parametrize(("seed", "spread"), [(0, 0.5), (1, 1.0), (2, 1.3)])
def test_sparse_graph_and_labels_equal_the_dense_reference(seed, spread):
    x, _ = blobs(seed, spread)
    dense, graph = dense_jaccard(x), jaccard.graph(jaccard.encode(x, neighbours.nearest(x, 30), 6), 0.62).tocoo()
    assert (graph.data <= 0.62).sum() == (dense <= 0.62).sum() < len(x) ** 2 / 4
    np.testing.assert_allclose(graph.data, dense[graph.row, graph.col], atol=1e-5)
    runs = [DBSCAN(eps, min_samples=4, metric="precomputed").fit_predict(dense) for eps in (0.58, 0.6, 0.62)]
    assert adjusted_rand_score(pseudo_labels.dbscan(x, Dbscan())[0], reliable_by_sets(*runs)) == 1


def test_both_methods_find_clear_clusters():
    x, truth = blobs(0, 0.1)
    assert adjusted_rand_score(truth, pseudo_labels.dbscan(x, Dbscan(k1=20))[0]) > 0.95
    assert adjusted_rand_score(truth, pseudo_labels.kmeans(x, 10)) > 0.85


def test_the_first_threshold_holds_in_later_rounds():
    usual, loose = np.array([0, 0, 1, 1, 2, 2]), np.array([0, 0, 0, 0, 1, 1])
    labels, threshold = pseudo_labels.keep_reliable(usual, usual, loose, 0.75)
    assert threshold == 0.75
    assert pseudo_labels.census(labels) == {"clusters": 1, "outliers": 4, "largest": 2}


@pytest.mark.parametrize(
    ("features", "settings", "words"),
    [(blobs(0, 9)[0], Dbscan(eps=0.03, k2=1), "No cluster"), (np.ones((300, 16), np.float32) / 4, Dbscan(), "giant")],
)
def test_no_cluster_or_one_giant_is_survived_and_reported(features, settings, words):
    labels, threshold = pseudo_labels.dbscan(features, settings)
    assert threshold == NO_THRESHOLD
    assert words in Contrastive().describe_round({"images": 300, **pseudo_labels.census(labels)})
