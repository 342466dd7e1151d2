"""miniImageNet in either of its usual layouts."""

from pathlib import Path

from cdfsl_jax.data import folders, table_listings
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import require


def listing(root: Path, split: str) -> Listing:
    """`root/split/class/image`, or the files that `root/split.csv` names in `root/images` or in `root` itself."""
    table = root / f"{split}.csv"
    if (root / split).is_dir():
        return folders.labelled(root / split)
    require(table.exists(), f"miniImageNet needs either the folder {root / split} or the file {table}.")
    return table_listings.labelled(table, [root / "images", root])
