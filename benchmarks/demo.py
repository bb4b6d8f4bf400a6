"""Shows the hybrid cache with no download: a Gemma shape with random weights, under a few minutes of load.

With `--picture FILE` it saves the dashboard as the README shows it, and ends. That needs Chromium and Playwright.
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys

from PIL import Image
from servers import COMMAND, NO_DRAFTS, TRANSOM, running

# A model with random weights repeats itself, which drafts would turn into a speed that no real model has.
_SERVER = ["gemma-3-270m", "--load-format", "dummy", "--kv-cache-memory-bytes", "512MiB", *NO_DRAFTS]
_LOAD = ["--concurrency", "4", "--num-prompts", "40", "--input-len", "3000", "--output-len", "300"]
_PICTURE_COLOURS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", metavar="FILE", help="save the dashboard as a PNG")
    parser.add_argument("--after", type=float, default=56, metavar="SECONDS", help="of load, before the picture")
    arguments = parser.parse_args()
    print("Starting Gemma 3 270M's shape with random weights. The first start compiles kernels.", flush=True)
    with contextlib.suppress(KeyboardInterrupt), running([*TRANSOM, *_SERVER]) as server:
        print(f"Watch the cache at {server.url}/", flush=True)
        load = subprocess.Popen([*COMMAND, "bench", server.url, *_LOAD])
        try:
            if arguments.picture:
                _save_picture(server.url, arguments.picture, arguments.after)
                return
            if load.wait():
                sys.exit("The load failed.")
        finally:
            load.kill()
        print(f"The load has ended. {server.url}/ stays up until Ctrl-C.", flush=True)
        server.process.wait()


def _save_picture(url: str, path: str, seconds: float) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 840}, device_scale_factor=1.5, color_scheme="dark")
        page.goto(url)
        page.wait_for_timeout(1000 * seconds)
        page.locator("#request-rows .decode").nth(1).wait_for()  # not a moment at which every prompt is half read
        picture = Image.open(io.BytesIO(page.screenshot(animations="disabled")))
    palette = picture.convert("RGB").quantize(_PICTURE_COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    palette.save(path, optimize=True)


if __name__ == "__main__":
    main()
