"""Finished stages kept in a folder, so that runs which begin alike train that part once."""

import dataclasses
from collections.abc import Mapping

from etils import epath

from cdfsl_jax import console, files, tensor_file
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.errors import UserError
from cdfsl_jax.training.checkpoints import Snapshot
from cdfsl_jax.training.stage import Recipe


@dataclasses.dataclass(frozen=True)
class SharedStages:
    folder: epath.Path
    recipe: Recipe
    data: Mapping[str, ImageSet]
    start: str  # a checksum of the starting weights

    def find(self, number: int) -> Snapshot | None:
        """The run as it stands after stage `number`."""
        if not self._path(number).exists():
            return None
        try:
            return Snapshot.from_tree_and_header(*tensor_file.load(self._path(number))[:2])
        except UserError as error:
            console.say(f"{error} Training that stage again.")
            return None

    def keep(self, number: int, snapshot: Snapshot) -> None:
        tensor_file.save(self._path(number), *snapshot.as_tree_and_header())

    def _path(self, number: int) -> epath.Path:
        """Named by everything that the stages so far have depended on."""
        stages = self.recipe.stages[: number + 1]
        views = [view for stage in stages for view in stage.views]
        inputs = [(self.data[v.sampler.split].fingerprint, self.recipe.augmentations[v.augmentation]) for v in views]
        name = files.digest(repr((self.recipe.seed, self.recipe.model, self.start, stages, inputs)))
        return self.folder / f"{name}.safetensors"
