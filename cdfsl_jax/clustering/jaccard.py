"""The k-reciprocal Jaccard distance (Zhong et al., 2017) as a sparse graph."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from cdfsl_jax import runtime

Neighbours = Int[np.ndarray, "n k"]

_ROWS_A_TASK = 256


def _in_blocks(count: int, rows_of: Callable[[slice], sparse.csr_array]) -> sparse.csr_array:
    """Builds a matrix in blocks of rows on every core. SciPy's sparse routines release the interpreter lock."""
    with ThreadPoolExecutor(runtime.cores()) as pool:
        blocks = pool.map(rows_of, (slice(start, start + _ROWS_A_TASK) for start in range(0, count, _ROWS_A_TASK)))
        return sparse.vstack(list(blocks), "csr")


def _adjacency(neighbours: Neighbours) -> sparse.csr_array:
    n, k = neighbours.shape
    starts = np.arange(0, n * k + 1, k, dtype=np.int32)
    return sparse.csr_array((np.ones(n * k, np.float32), np.sort(neighbours).ravel(), starts), (n, n))


def _reciprocal(neighbours: Neighbours) -> sparse.csr_array:
    near = _adjacency(neighbours)
    return near.multiply(near.T).tocsr()


def encode(features: Float[np.ndarray, "n dim"], neighbours: Neighbours, k2: int) -> sparse.csr_array:
    """V: each row a distribution over the point's expanded reciprocal neighbours. The features are unit vectors."""
    full, half = _reciprocal(neighbours), _reciprocal(neighbours[:, : round(neighbours.shape[1] / 2) + 1])
    half_sizes = half.sum(1)

    def softmax_rows(rows: slice) -> sparse.csr_array:
        own = full[rows]
        shared = (own @ half).multiply(own).tocsr()  # |R(i) & H(j)| for j in R(i); H is symmetric
        shared.data = (3 * shared.data > 2 * half_sizes[shared.indices]).astype(np.float32)
        weights = own + shared @ half
        for point, start, stop in zip(features[rows], weights.indptr, weights.indptr[1:], strict=False):
            closeness = np.exp(2 * (features[weights.indices[start:stop]] @ point) - 2)
            weights.data[start:stop] = closeness / closeness.sum()
        return weights

    weights, nearest = _in_blocks(len(features), softmax_rows), neighbours[:, :k2]
    averaging = _adjacency(nearest) / np.float32(nearest.shape[1])
    return _in_blocks(len(features), lambda rows: (averaging[rows] @ weights).sorted_indices())


def graph(encoded: sparse.csr_array, radius: float) -> sparse.csr_array:
    """The distance 1 - s / (2 - s), s = sum_k min(V[i,k], V[j,k]), of the pairs within `radius`, nearest first."""
    least_overlap = 2 * (1 - radius) / (2 - radius) - 1e-5
    roots = encoded.sqrt()
    roots_by_column = roots.T.tocsr()

    def distance_rows(rows: slice) -> sparse.csr_array:
        bound = (roots[rows] @ roots_by_column).tocoo()  # min(a, b) <= sqrt(a b) rules most pairs out cheaply
        possible = (bound.data >= least_overlap) & (bound.row + rows.start < bound.col)
        first, second = bound.row[possible], bound.col[possible]
        overlap = encoded[rows][first].minimum(encoded[second]).sum(1)
        close = overlap >= least_overlap
        return sparse.csr_array((overlap[close], (first[close], second[close])), bound.shape)

    upper = _in_blocks(encoded.shape[0], distance_rows)
    overlaps = (upper + upper.T + sparse.eye_array(upper.shape[0], dtype=np.float32)).tocsr()
    distances = np.maximum(1 - overlaps.data / (2 - overlaps.data), 0)
    order = np.argsort(np.repeat(2.0 * np.arange(upper.shape[0]), np.diff(overlaps.indptr)) + distances, kind="stable")
    return sparse.csr_array((distances[order], overlaps.indices[order], overlaps.indptr), upper.shape)
