"""Prepared TFDS image data sets, read without TensorFlow."""

import os
import threading
from typing import Any

from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import UserError, require, require_known


def listing(location: str, labelled: bool) -> Listing:
    """`NAME` or `NAME@SPLIT` under $TFDS_DATA_DIR. Without a split, all of them."""
    from tensorflow_datasets.core import read_only_builder, registered

    name, _, split = location.partition("@")
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except (registered.DatasetNotFoundError, ValueError) as error:
        raise UserError(
            f"No prepared TFDS data set {name!r} was found. Set TFDS_DATA_DIR, or prepare it with "
            f"`tfds build {name} --file_format=array_record`."
        ) from error
    return of_builder(builder, split or "all", labelled)


def of_builder(builder: Any, split: str, labelled: bool) -> Listing:
    import tensorflow_datasets as tfds

    origin, features = f"tfds:{builder.info.full_name}@{split}", builder.info.features
    require(
        builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD,
        f"{origin} is not stored for random access. Prepare it with --file_format=array_record.",
    )
    require_known("TFDS split", split.partition("[")[0], [*builder.info.splits, "all"])
    image = _feature(features, tfds.features.Image, "image", origin)
    records = builder.as_data_source(split=split, decoders={image: tfds.decode.SkipDecoding()})
    lock = threading.Lock()  # the record readers open lazily

    def fetch(name: str) -> bytes:
        with lock:
            return records[int(name.rpartition("#")[2])][image]

    labels = None
    if labelled:
        label = _feature(features, tfds.features.ClassLabel, "label", origin)
        numbers = [int(record[label]) for record in records]
        require(min(numbers) >= 0, f"{origin} has images without labels. Name a labelled split: NAME@SPLIT.")
        labels = [features[label].int2str(number) for number in numbers]
    version = (
        f"{builder.data_path} {(builder.data_path / 'dataset_info.json').stat().mtime} {builder.info.dataset_size}"
    )
    return Listing(origin, [f"{origin}#{index}" for index in range(len(records))], labels, fetch, version)


def _feature(features: Any, kind: type, usual_name: str, origin: str) -> str:
    names = [name for name, feature in features.items() if isinstance(feature, kind)]
    require(names, f"{origin} has no {usual_name} feature.")
    return usual_name if usual_name in names else names[0]
