"""The few-shot classifier as a scikit-learn estimator."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from cdfsl_jax import api
from cdfsl_jax.errors import require
from cdfsl_jax.inference.runs import Run
from cdfsl_jax.inference.streaming import Labeller


class FewShotClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Classifies paths, PIL images or arrays from a few labelled examples, through a frozen encoder.

    After `fit`, `classes_` holds the labels and `leave_one_out_` the accuracy to expect, from 0 to 1, or None where
    no class has a second example.
    """

    def __init__(self, run: Run, classifier: str | None = None) -> None:
        self.run = run
        self.classifier = classifier

    def fit(self, X: api.Images, y: ArrayLike) -> Self:
        support, labels = api.as_listing(X), np.asarray(y)
        require(
            labels.shape == (len(support.names),),
            f"There are {len(support.names)} images, but y has shape {labels.shape}.",
        )
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        support = dataclasses.replace(
            support, labels=[f"{number:09}" for number in numbers]
        )  # these sort as `classes_`
        encoder = api.load(self.run)
        self.labeller_ = Labeller.fit(encoder, self.classifier or encoder.own_classifier, support)
        validation = self.labeller_.predictor.validation
        self.leave_one_out_ = validation.accuracy / 100 if validation else None
        return self

    def predict_proba(self, X: api.Images) -> Float[np.ndarray, "n classes"]:
        check_is_fitted(self)
        rows = [row for _, row, _ in self.labeller_.probabilities(api.as_listing(X))]
        return np.reshape(rows, (-1, len(self.classes_)))

    def predict(self, X: api.Images) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def transform(self, X: api.Images) -> Float[np.ndarray, "n dim"]:
        check_is_fitted(self)
        return api.embed(self.labeller_.encoder, X, self.labeller_.classifier)
