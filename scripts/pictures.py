"""Opens Chromium and takes small screenshots, for the docs and the tutorials."""

import io
import shutil
import sys
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import Locator, expect

ROOT = Path(__file__).parents[1]
# The browser tests already know how to start Chromium and JupyterLab without a network.
sys.path.insert(0, str(ROOT / "tests" / "views"))

from view_browser import chromium, jupyterlab  # noqa: E402

__all__ = ["ROOT", "jupyterlab", "open_browser", "photograph"]

#: A larger picture gets fewer colours, to keep the repository small.
_PREFERRED_BYTES = 80_000


def open_browser():
    def find(*names: str) -> str:
        for name in names:
            if path := shutil.which(name):
                return path
        raise SystemExit("Chromium was not found. Install it with `playwright install chromium`.")

    return chromium(find)


def photograph(element: Locator) -> bytes:
    """Waits until `element` has finished drawing, and returns it as a palette PNG."""
    page = element.page
    page.mouse.move(0, 0)
    page.evaluate("document.activeElement.blur()")
    expect(element.locator(".ci-busy, .ci-trouble:not(:empty)")).to_have_count(0)
    deadline = time.monotonic() + 60
    previous, current = None, element.screenshot()
    while current != previous:
        if time.monotonic() > deadline:
            raise TimeoutError("The dashboard was still changing after 60 seconds.")
        page.wait_for_timeout(1000)
        previous, current = current, element.screenshot()
    image = Image.open(io.BytesIO(current)).convert("RGB")
    for colours in (256, 128, 64, 32):
        compact = io.BytesIO()
        image.quantize(colours, dither=Image.Dither.NONE).save(compact, "PNG", optimize=True)
        if compact.tell() <= _PREFERRED_BYTES:
            break
    return compact.getvalue()
