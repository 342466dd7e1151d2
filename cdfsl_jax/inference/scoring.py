"""Few-shot accuracy of an encoder on labelled images, or of features made elsewhere."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.errors import abridged, require
from cdfsl_jax.evaluation import embedding, episodes, statistics
from cdfsl_jax.evaluation.classifiers import Classifier
from cdfsl_jax.evaluation.episodes import Scores, Task
from cdfsl_jax.evaluation.protocol import Protocol
from cdfsl_jax.inference.encoder import Encoder


class Scored(NamedTuple):
    result: dict[str, Any]
    scores: Scores


@dataclasses.dataclass(frozen=True)
class TestSet:
    """Images for episodes. Queries come from `support` too, unless they have their own set."""

    support: ImageSet
    queries: ImageSet | None = None

    def require_fit(self, protocol: Protocol, query_option: str) -> None:
        def check(images: ImageSet, shot: int, query: int) -> None:
            episodes.require_enough(images.origin, images.class_sizes, protocol.way, shot, query, query_option)

        if self.queries is None:
            return check(self.support, max(protocol.shots), protocol.query)
        both = f"{self.support.origin} and {self.queries.origin}"
        lone = sorted(set(self.support.classes) ^ set(self.queries.classes))
        require(not lone, f"{both} must have the same classes. Only one of them has:{abridged(lone)}")
        shared = self.queries.names[np.isin(self.queries.digests, self.support.digests)].tolist()
        require(not shared, f"{len(shared):,} images are in both {both}:{abridged(shared)}")
        check(self.support, max(protocol.shots), 0)
        return check(self.queries, 0, protocol.query)


def score_images(encoder: Encoder, test: TestSet, protocol: Protocol, seed: int) -> list[Scored]:
    """Embeds each image once for each kind of feature that the classifiers read."""
    sets = [test.support] if test.queries is None else [test.support, test.queries]
    labels, first_query = np.concatenate([s.labels for s in sets]), None if test.queries is None else len(test.support)
    embedded: dict[tuple, Any] = {}
    scored = []
    for name in protocol.classifiers:
        readout = encoder.readout(name)
        kind = type(readout), getattr(readout, "block", None)
        if kind not in embedded:
            embedded[kind] = embedding.join(embedding.embed(readout, images) for images in sets)
        for task in protocol.tasks(seed):
            scored.append(score(name, encoder.classifier(name, task.shot), embedded[kind], labels, task, first_query))
    return scored


def score(name: str, classifier: Classifier, items: Any, labels: np.ndarray, task: Task, first_query: int | None = None) -> Scored:
    scores = episodes.run(classifier, items, labels, task, first_query)
    return Scored(statistics.result(scores.correct, task, name, classifier.transductive), scores)
