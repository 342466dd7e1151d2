"""A list of images that have not been read yet, and reading it in parallel."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cdfsl_jax import files, runtime
from cdfsl_jax.data.images import BrokenImage, Framing, ImageLike, read_image

_IMAGES_A_TASK = 16


@dataclasses.dataclass(frozen=True)
class Listing:
    origin: str  # the folder or data set, for messages
    names: Sequence[str]
    labels: Sequence[str] | None
    fetch: Callable[[str], ImageLike] = Path
    version: str | None = None  # set where the names are not paths of files

    @property
    def class_sizes(self) -> dict[str, int]:
        return collections.Counter(self.labels or ())

    def signature(self) -> str:
        """Changes whenever an image is added, removed or rewritten."""
        return files.digest([self.version or [_stamp(name) for name in self.names], list(self.names)])

    def select(self, keep: Sequence[int]) -> "Listing":
        labels = None if self.labels is None else [self.labels[index] for index in keep]
        return dataclasses.replace(self, names=[self.names[index] for index in keep], labels=labels)

    def read(self, framing: Framing) -> Iterator[np.ndarray | BrokenImage]:
        """Each image in order, or the reason it cannot be read. Only a few are held at a time."""

        def attempt(name: str) -> np.ndarray | BrokenImage:
            try:
                return read_image(self.fetch(name), framing)
            except BrokenImage as error:
                return BrokenImage(f"{name}: {error}")

        def attempt_all(names: Sequence[str]) -> list[np.ndarray | BrokenImage]:
            return [attempt(name) for name in names]

        workers = min(runtime.cores(), 16)
        pending: collections.deque[Future] = collections.deque()
        with ThreadPoolExecutor(workers) as pool:
            for start in range(0, len(self.names), _IMAGES_A_TASK):
                pending.append(pool.submit(attempt_all, self.names[start : start + _IMAGES_A_TASK]))
                if len(pending) > 4 * workers:
                    yield from pending.popleft().result()
            for task in pending:
                yield from task.result()


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = Path(path).stat()
    except OSError:  # a dangling link; reading will name it
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
