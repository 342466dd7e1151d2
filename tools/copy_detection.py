"""Measures how many re-saved and resized copies are found, and lists what matches among the images as they are.

python -m tools.copy_detection DIR... [--size 84]
"""

import argparse
import io
import time

import numpy as np
from PIL import Image

from cdfsl_jax.data import cache, copies, folders
from cdfsl_jax.data.images import Framing, read_image

CHANGES = {  # scale, and JPEG quality or None for PNG
    "JPEG 90": (1, 90),
    "JPEG 75": (1, 75),
    "JPEG 50": (1, 50),
    "x2": (2, None),
    "x0.5": (0.5, None),
    "x0.75, JPEG 75": (0.75, 75),
}


def changed(path: str, scale: float, quality: int | None) -> bytes:
    with Image.open(path) as image:
        resized = image.convert("RGB").resize((round(scale * image.width), round(scale * image.height)))
    file = io.BytesIO()
    resized.save(file, **({"format": "JPEG", "quality": quality} if quality else {"format": "PNG"}))
    return file.getvalue()


def measure(folder: str, framing: Framing, count: int, show: bool) -> list[str]:
    """Each cell is with the pixels at hand / from signatures alone."""
    images = cache.decoded(folders.unlabelled(folder), framing)
    grouped = [copies.groups(images.signatures, take) for take in (images.take, None)]
    chosen = np.random.default_rng(0).permutation(len(images))[:count]
    cells = [folder, f"{len(images):,}"]
    for change in CHANGES.values():
        pixels = np.stack([read_image(changed(name, *change), framing) for name in images.names[chosen]])
        recalls = []
        for first, takes in zip(grouped, ((pixels.__getitem__, images.take), None), strict=True):
            found = copies.matches(copies.signatures(pixels), images.signatures, takes)
            recalls.append(100 * np.mean((found >= 0) & (first[found] == first[chosen])))
        cells.append(" / ".join(f"{recall:.1f}" for recall in recalls))
    repeats = [np.flatnonzero(first != np.arange(len(images))) for first in grouped]
    for first, places, method in zip(grouped, repeats, ("pixels", "signatures"), strict=True):
        for place in places if show else ():
            print(method, images.names[first[place]], images.names[place])
    return [*cells, " / ".join(str(len(places)) for places in repeats)]


def search_seconds(training: int = 500_000, test: int = 20_000) -> float:
    """Processor time to match random signatures, with a copy of each test image among the training images."""
    signed = np.random.default_rng(0).integers(0, 256, (training, copies.SIGNATURE_BYTES), np.uint8)
    among = signed[:test].copy()
    among[:, [0, 20]] ^= 7  # other pixels, and three other signs
    began = time.process_time()
    copies.matches(signed, among)
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*")
    parser.add_argument("--time", action="store_true", help="time 500,000 images against 20,000")
    parser.add_argument("--size", type=int, default=84)
    parser.add_argument("--count", type=int, default=400, help="images of each folder that are copied")
    parser.add_argument("--pairs", action="store_true", help="print the matches within each folder, to look at")
    options = parser.parse_args()
    if options.time:
        return print(f"{search_seconds():.1f} s")
    print(" | ".join(["folder", "images", *CHANGES, "matches within"]))
    for folder in options.folders:
        print(
            " | ".join(measure(folder, Framing(options.size, options.size), options.count, options.pairs)), flush=True
        )


if __name__ == "__main__":
    main()
