"""Compiles a config's programs for H100s, on a machine without a GPU or data, and counts what each device does.

python -m tools.compile_for ssl:domainnet --devices 8 [--json] [--config.KEY=VALUE ...]
"""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from cdfsl_jax.errors import UserError, require, require_positive
from tools.compiling import child
from tools.compiling.programs import Job

_ROW = "{:<36}{:>8}{:>18}{:>13}{:>12}{:>16}{:>6}"
_HEADINGS = ("on each device", "kernels", "convolutions, GB", "the rest, GB", "memory, GB", "collective, MB", "fits")


def _parse(arguments: Sequence[str] | None) -> tuple[child.Request, bool]:
    parser = argparse.ArgumentParser("python -m tools.compile_for", description=__doc__, allow_abbrev=False)
    parser.add_argument("config", metavar="CONFIG", help="a name or file, with presets: ssl:domainnet")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--gigabytes", type=float, default=80, help="each device's memory. Default: %(default)s")
    parser.add_argument("--classes", type=int, default=Job.classes, help="in the source. Default: %(default)s")
    parser.add_argument("--pool", type=int, default=Job.pool, help="unlabelled images. Default: %(default)s")
    parser.add_argument("--test-images", type=int, default=Job.test_images, help="default: %(default)s")
    parser.add_argument(
        "--resident", type=int, default=0, help="images of each split held on the devices. Default: none"
    )
    parser.add_argument("--only", default="*", metavar="PATTERN", help="of the programs' names, such as 'train*'")
    parser.add_argument("--largest", type=int, default=0, metavar="N", help="list the N kernels that move most bytes")
    parser.add_argument("--json", action="store_true", help="print a list of objects")
    options, others = parser.parse_known_args(arguments)
    for other in others:
        require(other.startswith("--config.") and "=" in other, f"Unknown argument {other!r}. See --help.")
    require_positive(classes=options.classes, pool=options.pool, test_images=options.test_images)
    require(min(options.resident, options.largest) >= 0, "--resident and --largest must not be negative.")
    overrides = dict(other.removeprefix("--config.").split("=", 1) for other in others)
    job = Job(options.config, overrides, options.classes, options.pool, options.test_images, options.resident)
    return child.Request(job, options.devices, options.gigabytes, options.only, options.largest), options.json


def _print_row(found: dict[str, Any]) -> None:
    gigabytes = (f"{found[f'{kind}_bytes'] / 1e9:.2f}" for kind in ("convolution", "other", "memory"))
    exchanged, fits = f"{found['collective_bytes'] / 1e6:.1f}", "yes" if found["fits"] else "no"
    print(_ROW.format(found["program"], found["kernels"], *gigabytes, exchanged, fits), flush=True)
    for kernel in found.get("largest", ()):
        print(f"{kernel['bytes'] / 1e6:10.1f} MB  {kernel['result']}  {kernel['origin']}")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        request, as_json = _parse(arguments)
        if as_json:
            print(json.dumps(list(child.compile_all(request)), indent=2))
            return 0
        for number, found in enumerate(child.compile_all(request)):
            if not number:
                print(_ROW.format(*_HEADINGS))
            _print_row(found)
        return 0
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
