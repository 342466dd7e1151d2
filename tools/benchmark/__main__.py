"""Times the product beside a PyTorch peer, and prints ratios, compile time and peak memory.

    make peers && .venv/bin/python -m tools.benchmark [GROUP ...]

Each side of each case runs in a process of its own, one after the other, on the accelerator if there is one.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cdfsl_jax.reporting import tables
from tools.benchmark import cases


def measure(call, scratch):
    """Runs `module.function(**arguments)` in a new process, and adds its peak host memory."""
    module, function, arguments = call
    program = (
        f"import json; from tools.benchmark.{module} import {function}; print(json.dumps({function}(**{arguments!r})))"
    )
    environment = os.environ | {
        "CDFSL_CACHE": f"{scratch}/cache",
        "BENCHMARK_DIR": scratch,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    environment["BENCHMARK_BEGAN"] = str(time.time())
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=errors, env=environment
        )
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{module}.{function} failed:\n{errors.read().decode()[-3000:]}")
    return json.loads(output.splitlines()[-1]) | {"host_gb": usage.ru_maxrss / 1e6}


def memory(side):
    return f"{side['host_gb']:.1f}" + (f" + {side['device_gb']:.1f}" if side.get("device_gb") else "")


def row(case, ours, peer):
    def both(show):
        return show(ours) + (f" / {show(peer)}" if peer else "")

    def figure(side):
        return f"{side['images'] / side['seconds']:,.0f} images/s" if "images" in side else f"{side['seconds']:.3g} s"

    ratio = f"{peer['seconds'] / ours['seconds']:.2f}x" if peer else ""
    compiling = both(lambda side: f"{side['compile']:.1f}" if "compile" in side else "-")
    return case.name, figure(ours), figure(peer) if peer else "", ratio, compiling, both(memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(cases.GROUPS)}. Default: all")
    parser.add_argument("--only", default="", help="only the cases whose name matches this pattern")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        machine = measure(("ours", "machine", {}), scratch)
        print(machine["description"], flush=True)
        for group in options.groups or cases.GROUPS:
            title, other, make = cases.GROUPS[group]
            rows = []
            for case in make(machine["accelerator"], Path(scratch)):
                if re.search(options.only, case.name):
                    case.prepare()
                    rows.append(row(case, measure(case.ours, scratch), case.peer and measure(case.peer, scratch)))
                    print(*rows[-1], sep=" | ", file=sys.stderr)
            header = (title, "ours", other, "speed-up", "compiling, s", "peak memory, GB")
            print("\n" + tables.to_markdown(tables.Table(title, header, rows)), end="", flush=True)


if __name__ == "__main__":
    main()
