"""Runs the tutorials in JupyterLab, and saves their outputs with a picture of each dashboard.

    python scripts/refresh_notebooks.py                          every tutorial
    python scripts/refresh_notebooks.py notebooks/04_jax.ipynb   only the ones given

GitHub runs no widgets and strips the styles from HTML, so both are saved as PNG. To click
something before the picture is taken, list Playwright selectors in the cell's metadata:
`"click_before_picture": ["[data-name=fusion]"]`.
"""

import argparse
import os
import re
import shutil
import tempfile
from base64 import b64encode
from importlib.util import find_spec
from pathlib import Path

import nbformat
from pictures import ROOT, jupyterlab, open_browser, photograph
from playwright.sync_api import Browser, Locator, expect

WIDGET = "application/vnd.jupyter.widget-view+json"
STATIC_COPY = re.compile(r'class="[^"]*\bci-snapshot\b')
PROGRESS_BAR = re.compile(r"\d%\|")
#: Wide enough for the three panes of the Graph tab, and taller than any dashboard.
VIEWPORT = {"width": 1240, "height": 2000}
LAST_CELL = """() => {
    const cells = window.jupyterapp.shell.currentWidget.content.model.cells;
    return cells.get(cells.length - 1).toJSON();
}"""


def saved_outputs(outputs: list[dict], cell: Locator) -> list[dict]:
    """Replaces widgets and HTML by pictures. It keeps the plain text, which nbval compares."""
    saved, text = [], {}
    for index, output in enumerate(outputs):
        data = output.get("data", {})
        if WIDGET in data and PROGRESS_BAR.search(data.get("text/plain", "")):
            continue  # It has removed itself by now.
        if "text/plain" in data:
            text = {"text/plain": data["text/plain"]}
        if output.get("name") == "stderr":
            # Warnings name this machine's paths.
            print(f"  not saved: {output['text'].strip()}")
        elif STATIC_COPY.search(data.get("text/html", "")):
            pass  # The widget that follows hides this static copy, and takes over its text.
        elif WIDGET in data or "text/html" in data:
            shown = cell.locator(".jp-OutputArea > *").nth(index)
            expect(shown.locator(".ci-root, .jupyter-widgets").first).to_be_visible()
            picture = b64encode(photograph(shown.locator(".jp-OutputArea-output"))).decode()
            saved.append(output | {"data": text | {"image/png": picture}, "metadata": {}})
            text = {}
        elif data or output["output_type"] == "stream":
            saved.append(output)
            text = {}
    return saved


def refresh(path: Path, browser: Browser) -> None:
    notebook = nbformat.read(path, 4)
    with (
        tempfile.TemporaryDirectory() as folder,
        browser.new_page(viewport=VIEWPORT) as page,
        jupyterlab(Path(folder), page) as lab,
    ):
        for recording in path.parent.glob("*.inspector"):
            shutil.copy(recording, folder)
        for cell in notebook.cells:
            if cell.cell_type != "code":
                continue
            shown = lab.run(cell.source)
            lab.wait_for_kernel()
            for selector in cell.metadata.get("click_before_picture", []):
                shown.locator(selector).filter(visible=True).first.click()
                lab.wait_for_kernel()
            ran = page.evaluate(LAST_CELL)
            cell.execution_count = ran["execution_count"]
            cell.outputs = nbformat.from_dict(saved_outputs(ran["outputs"], shown))
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path)
    paths = parser.parse_args().notebooks or sorted((ROOT / "notebooks").glob("*.ipynb"))
    failed = []
    with tempfile.TemporaryDirectory() as cache, open_browser() as browser:
        # What earlier runs left in inductor's disk cache would add findings.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for path in paths:
            print(path.name, flush=True)
            if "pymc" in path.name and not find_spec("pymc"):
                print("  skipped: run this script on it with a Python that has PyMC")
                continue
            try:
                refresh(path, browser)
            except Exception as error:
                print(f"  failed, and left unchanged: {error!s:.600}")
                failed.append(path.name)
    if failed:
        raise SystemExit(f"Not refreshed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
