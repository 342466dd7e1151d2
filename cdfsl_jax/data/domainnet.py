"""The DomainNet benchmark: its fixed class split, its list files, and an unpacked copy."""

import functools
import json
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from cdfsl_jax.data import folders, prepared
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import require

TARGETS = ("clipart", "painting", "sketch")


@functools.cache
def class_split() -> dict[str, list[str]]:
    """The `source`, `unlabelled` and `test` classes, from tools/domainnet_split.py."""
    return json.loads(resources.files(__package__).joinpath("domainnet_split.json").read_text())


def list_names(domain: str) -> list[str]:
    return [f"{domain}_train.txt", f"{domain}_test.txt"]


def class_of(path: str) -> str:
    """By name, since the lists' numbers do not follow the folders."""
    return Path(path).parent.name


def listed(lists: Iterable[Path]) -> list[str]:
    """The sorted paths in files of `path label` lines."""
    lines = (line for path in lists for line in path.read_text("utf-8-sig", errors="replace").splitlines())
    return sorted({line.rsplit(maxsplit=1)[0].strip() for line in lines if line.strip()})


def of_split(paths: Iterable[str], split: str) -> list[str]:
    classes = set(class_split()[split])
    return [path for path in paths if class_of(path) in classes]


def listing(domain: str, split: str, root: str) -> Listing:
    if root:
        return _unpacked(Path(root), domain, split)
    from cdfsl_jax.data import domainnet_builder  # TFDS is slow to import

    return prepared.of_builder(domainnet_builder.prepare(domain), split, labelled=True)


def _unpacked(root: Path, domain: str, split: str) -> Listing:
    """Goes by the list files where the copy has them, since the archives hold unlisted duplicates."""
    present = folders.unlabelled(root / domain)
    lists = [path for folder in (root, root / "txt") for name in list_names(domain) if (path := folder / name).exists()]
    missing = set(list_names(domain)) - {path.name for path in lists}
    require(not (lists and missing), f"{root} has one of {domain}'s two list files. Add {''.join(missing)}.")
    names = of_split([str(root / path) for path in listed(lists)] or present.names, split)
    require(names, f"{root / domain} holds none of DomainNet's {split} classes.")
    return Listing(f"{root / domain} ({split} classes)", names, [class_of(name) for name in names])
