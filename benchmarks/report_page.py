"""The size of some report pages, and how long Chromium takes to open each and draw its map.

python benchmarks/report_page.py out/report.html classes.html
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def opening_s(browser: Browser, path: Path) -> float:
    """From asking for the file, in a tab with nothing cached, to a frame after the map's."""
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    start = time.perf_counter()
    page.goto(path.resolve().as_uri())
    page.wait_for_selector("body[data-drawn]")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    seconds = time.perf_counter() - start
    page.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    if (chromium := shutil.which("chromium")) is None:
        parser.error("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for path in arguments.pages:
            runs = [opening_s(browser, path) for _ in range(arguments.runs)]
            print(
                f"{path}: {path.stat().st_size / 1e6:.1f} MB, opens in "
                f"{statistics.median(runs):.2f} s (median; slowest {max(runs):.2f} s)"
            )


if __name__ == "__main__":
    main()
