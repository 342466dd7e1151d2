"""What a report needs from the images, gathered while a run still has them."""

import io
from collections.abc import Sequence

import numpy as np
from jax import Array
from jaxtyping import Float
from PIL import Image

from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.features import embedding
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.inference.scoring import Scored

_CLASSES_SHOWN, _MAPPED_CLASSES, _MAPPED_A_CLASS = 200, 20, 25
_CONFUSIONS, _MISTAKES_A_CONFUSION, _THUMBNAIL = 8, 4, 64


def png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def tsne(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE

    if not np.ptp(features, axis=0).any():  # a collapsed encoder
        return np.zeros((len(features), 2), np.float32)
    return TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, random_state=0).fit_transform(features)


def mapped_rows(labels: np.ndarray) -> np.ndarray:
    """As many images as a t-SNE plot can show."""
    return np.concatenate([np.flatnonzero(labels == label)[:_MAPPED_A_CLASS] for label in range(_MAPPED_CLASSES)])


def details(encoder: Encoder, test: ImageSet, scored: Sequence[Scored]) -> dict[str, np.ndarray]:
    """Every result's episodes, and a close look at the run's own classifier at its largest shot."""
    own = [each for each in scored if each.result["classifier"] == scored[0].result["classifier"]]
    _, queries, predicted = max(own, key=lambda each: each.result["shot"]).scores
    rows, readout = mapped_rows(test.labels), encoder.readout(encoder.classifier()).exported
    truth, shown = test.labels[queries], min(len(test.classes), _CLASSES_SHOWN)
    confusion = np.zeros((shown, shown + 1), np.int64)  # the last column holds the classes that are not shown
    np.add.at(confusion, (truth[truth < shown], np.minimum(predicted, shown)[truth < shown]), 1)
    errors = confusion[:, :shown] * (1 - np.eye(shown, dtype=int))
    worst = [divmod(cell, shown) for cell in np.argsort(-errors, axis=None)[:_CONFUSIONS].tolist() if errors.flat[cell]]
    mistakes = []
    for true, guess in worst:
        images, times = np.unique(queries[(truth == true) & (predicted == guess)], return_counts=True)
        mistakes += [(true, guess, image) for image in images[np.argsort(-times)[:_MISTAKES_A_CONFUSION]]]
    mistaken = np.array(mistakes, int).reshape(-1, 3)
    return {
        "correct": np.stack([each.scores.correct for each in scored]),
        "classes": np.array(test.classes[:shown]),
        "confusion": confusion,
        "examples": _thumbnails(test, np.unique(test.labels, return_index=True)[1][:shown]),
        "mistakes": mistaken[:, :2],
        "mistaken_images": _thumbnails(test, mistaken[:, 2]),
        "tsne": tsne(embedding.embed(encoder.frozen, readout, test.select(rows))),
        "tsne_labels": test.labels[rows],
    }


def _thumbnails(images: ImageSet, rows: np.ndarray) -> np.ndarray:
    small = [Image.fromarray(pixels).resize((_THUMBNAIL,) * 2) for pixels in images.take(rows)]
    return np.array(small, np.uint8).reshape(-1, _THUMBNAIL, _THUMBNAIL, 3)


def sheet(rows: Float[Array, "rows columns size size 3"]) -> bytes:
    framed = np.pad(rows, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=1)
    return png(np.rint(255 * np.vstack([np.hstack(row) for row in framed])).astype(np.uint8))
