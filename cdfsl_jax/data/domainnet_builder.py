"""Preparing one DomainNet domain with TFDS, without TensorFlow."""

import contextlib
import io
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import filelock
import tensorflow_datasets as tfds

from cdfsl_jax import files
from cdfsl_jax.data import domainnet, domainnet_download
from cdfsl_jax.errors import UserError


class CdfslDomainnet(tfds.core.GeneratorBasedBuilder):
    """One domain's listed images, in the benchmark's class splits."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name=name) for name in ("real", *domainnet.TARGETS)]

    def _info(self) -> tfds.core.DatasetInfo:
        classes = sorted(name for names in domainnet.class_split().values() for name in names)
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=classes)}
        return tfds.core.DatasetInfo(
            builder=self,
            description="DomainNet (Peng et al., 2019), split for cross-domain few-shot learning.",
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,  # the same order as an unpacked copy, and so the same results
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
        domain = self.builder_config.name
        *lists, archive = domainnet_download.obtain(domain)  # TFDS's downloader has no timeout
        paths = domainnet.listed(lists)
        splits = ("source",) if domain == "real" else ("unlabelled", "test")
        return {split: self._generate_examples(archive, domainnet.of_split(paths, split)) for split in splits}

    def _generate_examples(self, archive: Path, paths: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            with zipfile.ZipFile(archive) as images:
                for key, path in enumerate(paths):
                    yield key, {"image": io.BytesIO(images.read(path)), "label": domainnet.class_of(path)}
        except (zipfile.BadZipFile, zlib.error, KeyError) as error:
            raise UserError(f"{archive} is incomplete or damaged ({error}). Delete it and run again.") from error


def prepare(domain: str) -> CdfslDomainnet:
    """Files and domains that are already there are not fetched again."""
    folder = files.cache_dir("domainnet")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"), contextlib.redirect_stdout(sys.stderr):
        for unfinished in folder.glob(".*.partial"):
            unfinished.unlink()
        builder = CdfslDomainnet(config=domain, data_dir=folder / "tfds", file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder
