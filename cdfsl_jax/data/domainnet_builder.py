"""Downloading one DomainNet domain and preparing it with TFDS, without TensorFlow."""

import contextlib
import io
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import filelock
import requests
import tensorflow_datasets as tfds

from cdfsl_jax import files
from cdfsl_jax.data import domainnet
from cdfsl_jax.errors import UserError

_HOME = "http://csr.bu.edu/ftp/visda/2019/multi-source"


def _urls(domain: str) -> dict[str, str]:
    base = os.environ.get("CDFSL_DOMAINNET_URL", _HOME).rstrip("/")
    archive = f"groundtruth/{domain}.zip" if domain in ("clipart", "painting") else f"{domain}.zip"
    paths = [*(f"domainnet/txt/{name}" for name in domainnet.list_names(domain)), archive]
    return {Path(path).name: f"{base}/{path}" for path in paths}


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
        *lists, archive = (_obtain(dl_manager, domain, name) for name in _urls(domain))
        paths = domainnet.listed(lists)
        splits = ("source",) if domain == "real" else ("unlabelled", "test")
        return {split: self._generate_examples(archive, domainnet.of_split(paths, split)) for split in splits}

    def _generate_examples(self, archive: Path, paths: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            with zipfile.ZipFile(archive) as images:
                for key, path in enumerate(paths):
                    yield key, {"image": io.BytesIO(images.read(path)), "label": domainnet.class_of(path)}
        except (zipfile.BadZipFile, KeyError) as error:
            raise UserError(f"{archive} is incomplete or damaged ({error}). Delete it and run again.") from error


def _obtain(downloads: tfds.download.DownloadManager, domain: str, name: str) -> Path:
    folder = files.cache_dir("domainnet")
    if (folder / name).exists():
        return folder / name
    try:
        return Path(downloads.download(_urls(domain)[name]))
    except (requests.RequestException, tfds.download.DownloadError) as error:
        wanted = "".join(f"\n  {url}" for url in _urls(domain).values())
        raise UserError(
            f"The download of DomainNet's {name} failed ({type(error).__name__}). Run again to retry it, or give an "
            f"unpacked copy with --config.data.root=DIR, or put these files in {folder}:{wanted}"
        ) from error


def prepare(domain: str) -> CdfslDomainnet:
    """Files and domains that are already there are not fetched again."""
    folder = files.cache_dir("domainnet")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"), contextlib.redirect_stdout(sys.stderr):
        for unfinished in folder.glob("tfds/downloads/**/*.tmp.*"):
            shutil.rmtree(unfinished)
        builder = CdfslDomainnet(config=domain, data_dir=folder / "tfds", file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder
