"""Measures the time from a key press on the labelling page until it shows the saved label's effect, in Chromium.

python -m tools.label_latency RUN DIR [--labelled 100] [--presses 100]

DIR has a folder for each class. The labels go to a temporary table.
"""

import argparse
import shutil
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from cdfsl_jax.data import folders
from cdfsl_jax.labelling import api
from cdfsl_jax.reporting import tables

FLAGS = [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
PRESS = """key => new Promise(done => {
    const began = performance.now(), progress = document.getElementById("progress"), before = progress.textContent;
    const check = () =>
        progress.textContent === before ? requestAnimationFrame(check) : done(performance.now() - began);
    document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    check();
})"""


def press(address, presses):
    """Milliseconds for each press, and the seconds from the last until the page has settled."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS).new_page()
        page.goto(address)
        times = []
        for _ in range(presses):
            time.sleep(0.5)
            page.locator("#guesses button:visible").first.wait_for()
            times.append(page.evaluate(PRESS, "Enter"))
        began = time.monotonic()
        page.locator("#updating").wait_for(state="hidden", timeout=0)
        return times, time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--labelled", type=int, default=100, help="images that have labels at the start")
    parser.add_argument("--presses", type=int, default=100)
    options = parser.parse_args()
    images = folders.labelled(options.folder.absolute())
    known = images.select(np.random.default_rng(0).permutation(len(images.names))[: options.labelled].tolist())
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "labels.csv")
        table.write_text(
            tables.to_csv(tables.Table("", ["path", "label"], [*zip(known.names, known.labels, strict=True)]))
        )
        with api.page(options.run, options.folder, table) as (server, address):
            threading.Thread(target=server.serve_forever, daemon=True).start()
            times, settling = press(address, options.presses)
            server.shutdown()
    median, most = np.percentile(times, [50, 95])
    print(f"{images.counts()}: median {median:.0f} ms, 95% within {most:.0f}, longest {max(times):.0f}.")
    print(f"Settled {settling:.1f} s after the last label.")


if __name__ == "__main__":
    main()
