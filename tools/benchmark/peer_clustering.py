"""scikit-learn's Euclidean DBSCAN: one run, with no Jaccard distance, so less work than ours."""

from sklearn.cluster import DBSCAN

from tools.benchmark import inputs


def cluster(points):
    features, _ = inputs.features(points, 512, classes=points // 100, noise=2)
    return {"seconds": inputs.seconds(lambda: DBSCAN(0.6, min_samples=4, n_jobs=-1).fit(features))}
