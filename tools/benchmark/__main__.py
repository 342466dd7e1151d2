"""Times the product beside a PyTorch peer, and prints ratios, compile time and peak memory.

    make peers && .venv/bin/python -m tools.benchmark [GROUP ...]

Each side of each case runs in a process of its own, one after the other, on the accelerator if there is one.
With --results DIR each side's figures are kept in DIR/GROUP.json as they come, and the same command resumes.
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

from cdfsl_jax import files
from cdfsl_jax.reporting import tables
from tools.benchmark import cases

# What a side's error output says when it lacks something, and what it lacks.
NEEDS = {
    r"ModuleNotFoundError: No module named '(\w+)": r"\1",
    r"could not be fetched from the Hugging Face hub|couldn't connect to": "a network",
    r"PyTorch sees no GPU": "a PyTorch that sees the accelerator",
}
PEER_ON_THE_GPU = "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"


def measure(call, scratch, accelerator=False):
    """Runs `module.function(**arguments)` in a new process, and adds its peak host memory."""
    module, function, arguments = call
    program = (
        f"import json; from tools.benchmark.{module} import {function}; print(json.dumps({function}(**{arguments!r})))"
    )
    if accelerator and module == "peer":  # or else the ratio would be that of a GPU to a CPU
        program = f"{PEER_ON_THE_GPU}; {program}"
    environment = os.environ | {
        "CDFSL_CACHE": f"{scratch}/cache",
        "CDFSL_FEATURE_CACHE_GB": "0",  # or a second run would embed nothing, while the peer embeds all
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
            return unmeasured(f"{module}.{function}", errors.read().decode(errors="replace"))
    return json.loads(output.splitlines()[-1]) | {"host_gb": usage.ru_maxrss / 1e6}


def unmeasured(name, errors):
    for pattern, need in NEEDS.items():
        if found := re.search(pattern, errors):
            return {"needs": found.expand(need)}
    print(f"{name} failed:\n{errors[-3000:]}", file=sys.stderr)
    return {"failed": True}


def memory(side):
    return f"{side['host_gb']:.1f}" + (f" + {side['device_gb']:.1f}" if side.get("device_gb") else "")


def figure(side):
    if "seconds" not in side:
        return f"needs {side['needs']}" if "needs" in side else "failed"
    return f"{side['images'] / side['seconds']:,.0f} images/s" if "images" in side else f"{side['seconds']:.3g} s"


def row(name, sides):
    def both(show):
        return " / ".join(show(side) if "seconds" in side else "-" for side in sides.values())

    ours, peer = sides["ours"], sides.get("peer", {})
    ratio = f"{peer['seconds'] / ours['seconds']:.2f}x" if "seconds" in ours and "seconds" in peer else ""
    compiling = both(lambda side: f"{side['compile']:.1f}" if "compile" in side else "-")
    return name, figure(ours), figure(peer) if peer else "", ratio, compiling, both(memory)


def show(group, measured):
    title, other, _ = cases.GROUPS[group]
    header = (title, "ours", other, "speed-up", "compiling, s", "peak memory, GB")
    rows = [row(name, sides) for name, sides in measured.items()]
    print("\n" + tables.to_markdown(tables.Table(title, header, rows)), end="", flush=True)


def complete(group, file, only, machine, scratch):
    """Measures the sides for which `file` has no figure. Returns every case that it then holds."""
    stored = files.read_json(file) if file.exists() else {"machine": machine, "cases": {}}
    if stored["machine"] != machine:
        sys.exit(f"{file} was measured on another machine or other versions. Choose another --results.")
    for case in cases.GROUPS[group][2](machine["accelerator"], Path(scratch)):
        for side, call in {"ours": case.ours, "peer": case.peer}.items():
            known = stored["cases"].get(case.name, {}).get(side, {})
            if call and re.search(only, case.name) and "seconds" not in known:
                case.prepare()
                found = measure(call, scratch, machine["accelerator"])
                stored["cases"].setdefault(case.name, {})[side] = found
                files.write_json(file, stored)
                print(f"{case.name} | {side} | {figure(found)}", file=sys.stderr)
    return stored["cases"]


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(cases.GROUPS)}. Default: all")
    parser.add_argument("--only", default="", help="only the cases whose name matches this pattern")
    parser.add_argument("--results", type=Path, metavar="DIR", help="keep the figures here, and resume from them")
    parser.add_argument("--tables", action="store_true", help="print the tables from --results, and measure nothing")
    options = parser.parse_args()
    if unknown := set(options.groups) - cases.GROUPS.keys():
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if options.tables and not options.results:
        parser.error("--tables needs --results")
    options.groups = options.groups or list(cases.GROUPS)
    return options


def main():
    options, failed = parse(), []
    if options.tables:
        for group in options.groups:
            if (file := options.results / f"{group}.json").exists():
                show(group, files.read_json(file)["cases"])
        return
    with tempfile.TemporaryDirectory() as scratch:
        found = measure(("ours", "machine", {}), scratch)
        if "description" not in found:
            sys.exit("JAX does not start here.")
        machine = {"accelerator": found["accelerator"], **json.loads(found["description"])}
        print(found["description"], flush=True)
        for group in options.groups:
            measured = complete(
                group, Path(options.results or scratch, f"{group}.json"), options.only, machine, scratch
            )
            show(group, measured)
            failed += [name for name, sides in measured.items() if any("failed" in side for side in sides.values())]
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
