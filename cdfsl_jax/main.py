"""`python -m cdfsl_jax.main --config=FILE[:PRESETS] ...`: the same as `cdfsl train`."""

import sys

from cdfsl_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
