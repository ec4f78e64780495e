"""A Chromium that reports what it should not do, and Jupyter servers on loopback."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ipywidgets
import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)
#: Milliseconds that a cell may take, with a cold compiler on a busy machine.
SLOW = 240_000

needs_controls = pytest.mark.skipif(
    ipywidgets.__version__.startswith("7."), reason="JupyterLab 4 has no ipywidgets 7 controls"
)

_DONE = re.compile(r"\[\d+\]")
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
# Our script runs from a blob in a notebook, and inline in the HTML file.
_OURS = ("blob:", "file:", "anywidget")


@contextmanager
def chromium(need):
    with sync_playwright() as playwright:
        downloaded = playwright.chromium.executable_path
        path = need("chromium", "chromium-browser", "google-chrome", downloaded)
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


class Watched:
    """A page, and its `complaints`: outside requests, dialogs and our script's errors."""

    def __init__(self, browser, **options):
        self.page = browser.new_page(**{"viewport": {"width": 1400, "height": 1300}} | options)
        self.complaints = []
        self.page.on("request", self._request)
        self.page.on("dialog", self._dialog)
        self.page.on("pageerror", lambda error: self._error(f"{error} {error.stack}"))
        self.page.on("console", self._console)

    def _request(self, request):
        url = urlsplit(request.url)
        if url.scheme not in ("data", "blob", "file") and url.hostname != "127.0.0.1":
            self.complaints.append(f"request to {request.url}")

    def _dialog(self, dialog):
        self.complaints.append(f"dialog {dialog.message}")
        dialog.dismiss()

    def _console(self, entry):
        if entry.type == "error":
            self._error(f"{entry.text} {entry.location['url']}")

    def _error(self, text):
        if "Failed to initialize model" in text:
            return  # This is anywidget's, on a busy machine, and the dashboard recovers from it.
        if self.page.url.startswith("file:") or any(sign in text for sign in _OURS):
            self.complaints.append(text)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _server(folder, arguments):
    """Runs `python -m ...` on a free port, away from the user's own Jupyter settings."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    private = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(folder / name.lower()) for name in private}
    environment["JUPYTER_PREFER_ENV_PATH"] = "0"
    log = folder / "server.log"
    command = [sys.executable, "-m", *arguments, "--no-browser", f"--port={port}"]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 120
        # Jupyter prints its address a moment before it listens there.
        while f":{port}/" not in log.read_text() or not _is_listening(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        try:
            server.wait(5)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def voila(folder, notebook):
    """Voilà's own template links an icon font on a CDN, so the test serves it without that."""
    stock = Path(sys.prefix, "share/jupyter/voila/templates/lab/index.html.j2").read_text()
    own = folder / "jupyter_data_dir/voila/templates/lab/index.html.j2"
    own.parent.mkdir(parents=True)
    own.write_text(re.sub(r'<link [^>]*href="https://[^>]*>', "", stock))
    return _server(folder, ["voila", str(notebook), "--Voila.ip=127.0.0.1"])


@contextmanager
def jupyterlab(folder, page):
    """Opens an empty notebook in `page`."""
    for name, values in _LAB_SETTINGS.items():
        path = (
            folder / f"jupyter_config_dir/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    kernel = {"name": "python3", "display_name": "Python 3"}
    notebook = {"cells": [], "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    (folder / "test.ipynb").write_text(json.dumps(notebook))
    token = secrets.token_hex()
    arguments = [
        "jupyterlab",
        "--ip=127.0.0.1",
        "--allow-root",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with _server(folder, arguments) as address:
        page.goto(f"{address}/lab/tree/test.ipynb?token={token}")
        lab = Lab(page)
        lab.wait_for_kernel()
        lab.command("application:toggle-left-area")
        yield lab


class Lab:
    _PANEL = "window.jupyterapp?.shell.currentWidget"

    def __init__(self, page):
        self.page = page

    def wait_for_kernel(self):
        kernel = f"{self._PANEL}?.sessionContext?.session?.kernel"
        ready = f"{kernel}?.connectionStatus === 'connected' && {kernel}.status === 'idle'"
        self.page.wait_for_function(ready, timeout=SLOW)

    def command(self, name, **arguments):
        run = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(run, [name, arguments])

    def start(self, code):
        """Adds a cell and starts it. Gives the cell."""
        index = self.page.evaluate(
            f"""(source) => {{
                const notebook = {self._PANEL}.content;
                const index = notebook.widgets.length;
                notebook.model.sharedModel.insertCell(
                    index, {{cell_type: "code", source, metadata: {{trusted: true}}}});
                notebook.activeCellIndex = index;
                notebook.deselectAll();
                window.jupyterapp.commands.execute("notebook:run-cell");
                return index;
            }}""",
            code,
        )
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def finish(self, cell):
        expect(cell.locator(".jp-InputPrompt")).to_have_text(_DONE, timeout=SLOW)
        errors = cell.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()
        assert not [text for text in errors if "Traceback" in text or "not be drawn" in text]
        return cell

    def run(self, code):
        return self.finish(self.start(code))

    def clear(self):
        self.command("notebook:clear-all-cell-outputs")
