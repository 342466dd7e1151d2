"""The state behind the page. A label is saved and shown at once, and two threads catch up with it."""

import threading
from collections.abc import Callable
from typing import NamedTuple, Self

import jax

from cdfsl_jax.data import labels as spellings
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.inference.validation import Validation
from cdfsl_jax.labelling import predictions
from cdfsl_jax.labelling.collection import Collection
from cdfsl_jax.labelling.predictions import Predictions, Settled
from cdfsl_jax.labelling.sheet import Sheet

_BATCH, _LOW = 15, 7  # suggestions that are chosen together, once so few are left
_LONGEST_NAME = 200
_FITS_KEPT = 25  # whose compiled programs stay in memory


class Step(NamedTuple):
    place: int
    before: str | None = None  # the text of its cell. None for a skip
    after: str = ""


class Workspace:
    """Hold `lock` to use it. As a context manager it runs its threads."""

    def __init__(self, images: Collection, sheet: Sheet) -> None:
        self.images, self.lock = images, threading.Condition()
        self.labels: dict[int, str] = {}
        self.predictions: Predictions | None = None
        self.queue: list[int] = []
        self.skipped: set[int] = set()
        self.steps: list[Step] = []
        self.exhausted = False  # whether there is nothing more to suggest
        self.table_problem = self.problem = ""
        self._last: Settled | None = None
        self._revision, self._settled_revision, self._fits, self._open = 0, 0, 0, True
        self._threads = [
            threading.Thread(target=self._keep_up, args=job, daemon=True)
            for job in ((lambda: self.settled, self._settle), (lambda: self._stocked, self._suggest))
        ]
        self._adopt(sheet)

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._open = False
            self.lock.notify_all()
        for thread in self._threads:
            thread.join()

    @property
    def settled(self) -> bool:
        return self._settled_revision == self._revision

    @property
    def validation(self) -> Validation | None:
        return self._last.validation if self._last else None

    def refresh(self) -> None:
        """Takes in edits that were made to the file. While it cannot be read, `table_problem` says why."""
        try:
            if not self.sheet.is_current():
                self._adopt(Sheet(self.sheet.file))
            self.table_problem = ""
        except (UserError, OSError) as error:
            self.table_problem = str(error)

    def label(self, place: int, name: str) -> None:
        """An empty name takes the image's label away."""
        self._require_image(place)
        self._require_table()
        name = " ".join(name.split())
        require(len(name) <= _LONGEST_NAME, f"A class's name has at most {_LONGEST_NAME} characters.")
        require(not any(c < " " or "\ud800" <= c <= "\udfff" for c in name), "A class's name must be plain text.")
        require(not name or self.sheet.reads_as(name) == name, f"A table cannot hold {name!r} as a class's name.")
        (name,) = spellings.spelled_like([name], set(self.labels.values()))
        before = self.sheet.written(self.images.identities[place])
        if name != before:
            self._write(place, name)
            self.steps.append(Step(place, before, name))

    def skip(self, place: int) -> None:
        self._require_image(place)
        if place in self.queue:
            self.skipped.add(place)
            self.queue.remove(place)
            self.steps.append(Step(place))
            self.lock.notify_all()

    def undo(self) -> None:
        require(self.steps, "There is nothing to undo.")
        self._require_table()
        place, before, after = self.steps[-1]
        if before is None:
            self.skipped.discard(place)
        elif self.sheet.written(self.images.identities[place]) == after:
            self._write(place, before)
        else:
            self.steps.pop()
            raise UserError("That label has since been changed in the file, so it stays as it is there.")
        self.steps.pop()
        if place not in self.labels:
            self.queue = [place, *(other for other in self.queue if other != place)]

    def _require_image(self, place: int) -> None:
        require(0 <= place < self.images.size, "There is no such image.")

    def _require_table(self) -> None:
        self.refresh()
        require(not self.table_problem, "Nothing was saved, because the table cannot be read.")

    def _write(self, place: int, text: str) -> None:
        self.sheet.write(self.images.identities[place], self.images.listing.names[place], text)
        self._adopt(self.sheet)

    def _adopt(self, sheet: Sheet) -> None:
        labels = self.images.placed(sheet.labels)
        self.sheet = sheet
        if labels == self.labels:
            return
        self.exhausted &= labels.keys() >= self.labels.keys()
        self.labels, self._revision = labels, self._revision + 1
        self.queue = [place for place in self.queue if place not in labels]
        if len(set(labels.values())) > 1:
            self.predictions = predictions.provisional(self.images, labels, self._last)
        else:
            self.predictions, self._last, self._settled_revision = None, None, self._revision
        with self.lock:
            self.lock.notify_all()

    def _keep_up(self, is_done: Callable[[], bool], work: Callable[[], None]) -> None:
        while True:
            with self.lock:
                self.lock.wait_for(lambda: not (self._open and is_done()))
                if not self._open:
                    return
            work()

    def _settle(self) -> None:
        with self.lock:
            if self.settled:
                return
            revision, paths, images = self._revision, self.sheet.spellings, self.images.identities
            labels = dict(sorted(self.labels.items(), key=lambda pair: (pair[1], paths[images[pair[0]]])))
        self._fits += 1
        if self._fits % _FITS_KEPT == 0:
            jax.clear_caches()
        try:
            result, problem = predictions.settled(self.images, labels), ""
        except Exception as error:  # labelling goes on, and the page says what is wrong
            result, problem = None, f"The answers are rough ones, because the classifier failed. {error}"
        with self.lock:
            if self.predictions is None:
                return
            self._last, self._settled_revision, self.problem = result, revision, problem
            if result and self.settled:
                self.predictions = result.predictions
            else:
                self.predictions = predictions.provisional(self.images, self.labels, result)

    @property
    def _stocked(self) -> bool:
        return self.exhausted or len(self.queue) > _LOW

    def _suggest(self) -> None:
        with self.lock:
            labels, passed = self.labels, [*self.queue, *self.skipped, *self.images.places(self.sheet.declined())]
        try:
            chosen = self.images.suggestions(_BATCH, labels, passed)
        except Exception as error:
            chosen, self.problem = [], f"No more images could be chosen. {error}"
        with self.lock:
            dealt_with = {*self.labels, *self.skipped, *self.queue}
            self.queue += [place for place in chosen if place not in dealt_with]
            self.exhausted = len(chosen) < _BATCH and self.labels.keys() >= labels.keys()
