"""Draws the benchmark's fixed class split from DomainNet's list files.

usage: python -m tools.domainnet_split LISTS_DIR > cdfsl_jax/data/domainnet_split.json
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np

from cdfsl_jax.data import domainnet

TEST_CLASSES, SOURCE_CLASSES = 20, 64
TEST_IMAGES = 100  # at least, in each target, over both its lists
SOURCE_IMAGES = 100  # at least, in real's test list alone, which holds 30% of the domain


def draw(lists: Path, seed: int = 0) -> dict[str, list[str]]:
    def sizes(*names: str) -> Counter[str]:
        return Counter(map(domainnet.class_of, domainnet.listed(lists / name for name in names)))

    real, targets = sizes("real_test.txt"), [sizes(*domainnet.list_names(domain)) for domain in domainnet.TARGETS]
    order = np.random.RandomState(seed).permutation(sorted(real)).tolist()
    test = [name for name in order if min(target[name] for target in targets) >= TEST_IMAGES][:TEST_CLASSES]
    source = [name for name in order if name not in test and real[name] >= SOURCE_IMAGES][:SOURCE_CLASSES]
    return {"source": sorted(source), "unlabelled": sorted(set(order) - {*source, *test}), "test": sorted(test)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", type=Path)
    print(json.dumps(draw(parser.parse_args().lists), indent=1))
