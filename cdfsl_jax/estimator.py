"""The few-shot classifier as a scikit-learn estimator."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from cdfsl_jax import api
from cdfsl_jax.classifiers.choosing import Choice
from cdfsl_jax.data import labels as spellings
from cdfsl_jax.errors import require
from cdfsl_jax.features import embedding
from cdfsl_jax.inference import given, streaming
from cdfsl_jax.inference.fitted import FittedClassifier
from cdfsl_jax.inference.given import Images
from cdfsl_jax.inference.runs import Run


class FewShotClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """Classifies paths, PIL images or arrays from a few labelled examples, through a frozen encoder.

    After `fit`, `classes_` holds the labels and `leave_one_out_` the balanced accuracy to expect, from 0 to 1.
    `validation_` adds its interval and the classes that it leaves out. Both are None if no class has a second example.
    """

    def __init__(self, run: Run, classifier: Choice | None = None) -> None:
        self.run = run
        self.classifier = classifier

    def fit(self, X: Images, y: ArrayLike) -> Self:
        support = given.listing(X)
        labels = given.labels(y, len(support.names), "images")
        if labels.dtype.kind == "U":
            labels = np.array(spellings.merged(labels.tolist(), "y"))
        self.classes_, numbers = np.unique(labels, return_inverse=True)
        require(len(self.classes_) > 1, "A classifier needs at least two classes, and y has 1 class.")
        support = dataclasses.replace(support, labels=[f"{number:09}" for number in numbers])  # sorted as `classes_`
        encoder = api.load(self.run)
        self.fitted_ = FittedClassifier.fit(encoder, encoder.classifier(self.classifier), support)
        self.validation_ = found = self.fitted_.validation
        if found:
            self.validation_ = found._replace(untested=tuple(str(self.classes_[int(name)]) for name in found.untested))
        self.leave_one_out_ = found.accuracy / 100 if found else None
        return self

    def predict_proba(self, X: Images) -> Float[np.ndarray, "n classes"]:
        check_is_fitted(self)
        rows = [judgement.probabilities for judgement in self.fitted_.judgements(given.listing(X))]
        return np.reshape(rows, (-1, len(self.classes_)))

    def predict(self, X: Images) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def transform(self, X: Images) -> Float[np.ndarray, "n dim"]:
        check_is_fitted(self)
        readout = self.fitted_.readout.exported
        return streaming.read_out_all(self.fitted_.encoder, readout, given.listing(X), streaming.refuse)[1]

    @property
    def _n_features_out(self) -> int:
        return embedding.shapes(self.fitted_.encoder.frozen, self.fitted_.readout.exported).shape[1]
