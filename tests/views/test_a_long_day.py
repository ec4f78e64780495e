"""JupyterLab on a busy machine, through reloads and restarts."""

import json
import re

import pytest
from playwright.sync_api import expect
from view_browser import SLOW, jupyterlab, needs_controls

pytestmark = [pytest.mark.browser, pytest.mark.portable, pytest.mark.slow]

SETUP = """%load_ext inspector
import torch, inspector
class Block(torch.nn.Module):
    def forward(self, h):
        return h + h.tanh().erf()
net = torch.compile(torch.nn.Sequential(Block(), Block(), Block()), backend="aot_eager")"""
CELL = "%%inspect\nnet(torch.ones(4)); net(torch.ones(6)); net(torch.ones(6).double());"
KERNEL = "window.jupyterapp.shell.currentWidget.sessionContext"


@pytest.fixture
def lab(page, tmp_path):
    with jupyterlab(tmp_path, page) as opened:
        opened.run(SETUP)
        yield opened


def saved(lab, tmp_path):
    lab.command("docmanager:save")
    cells = json.loads((tmp_path / "test.ipynb").read_text())["cells"]
    outputs = (each.get("data", {}) for cell in cells for each in cell.get("outputs", ()))
    return [
        "".join(each["text/html"]).partition("</style>")[2]
        for each in outputs
        if "text/html" in each
    ]


def test_a_slow_start_is_recovered_from(lab):
    page = lab.page
    # Throttling alone only sometimes passes anywidget's limit, so the limit is cut short too.
    page.evaluate(
        "() => { const real = AbortSignal.timeout.bind(AbortSignal);"
        " AbortSignal.timeout = (ms) => ms === 2000 ? real(0) : real(ms); }"
    )
    page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": 4})
    with page.expect_event("pageerror", lambda e: "Failed to initialize" in str(e), timeout=SLOW):
        dashboard = lab.run("%inspect on").locator(".ci-dashboard")
        lab.run("net(torch.ones(4));")
    expect(dashboard.locator(".ci-totals")).to_contain_text("1 call")
    dashboard.get_by_role("tab", name="Guards").click()
    expect(dashboard).to_contain_text("A call hits this entry only if")


@pytest.mark.parametrize("ending", ["restartKernel", "shutdown"])
def test_without_its_kernel_it_keeps_its_picture_and_says_why(lab, ending):
    dashboard = lab.run(CELL).locator(".ci-dashboard")
    groups = dashboard.locator(".ci-pane[data-shows=aten] .ci-group")
    expect(groups).to_have_count(3)
    lab.page.evaluate(f"async () => {{ await {KERNEL}.{ending}() }}")
    groups.first.click()
    expect(dashboard.get_by_role("alert")).to_contain_text("Run the cell again")
    dashboard.get_by_role("button", name="Call 1: compile").click()
    expect(groups).to_have_count(3)
    dashboard.get_by_role("tab", name="Guards").click()
    expect(dashboard.get_by_role("tabpanel")).to_contain_text("has stopped")
    expect(dashboard).not_to_contain_text("Cannot send")


def test_a_request_to_a_busy_kernel_times_out_and_fills_in_later(lab, tmp_path):
    dashboard = lab.run(CELL).locator(".ci-dashboard")
    lab.run(
        "import pathlib, time\n"
        "from inspector.views.requests import RequestHandler\n"
        "usual = RequestHandler.answer\n"
        "def slow(*args):\n"
        "    while not pathlib.Path('go').exists(): time.sleep(0.05)\n"
        "    return usual(*args)\n"
        "RequestHandler.answer = slow"
    )
    dashboard.get_by_role("tab", name="Guards").click()
    try:
        expect(dashboard.get_by_role("alert")).to_contain_text("has not answered", timeout=60_000)
    finally:
        (tmp_path / "go").touch()
    expect(dashboard).to_contain_text("A call hits this entry only if")
    expect(dashboard.get_by_role("alert")).to_be_hidden()


@needs_controls
def test_a_saved_notebook_holds_what_was_on_screen_after_a_reload(lab, tmp_path):
    lab.run("%inspect on")
    lab.run("net(torch.ones(4));")
    lab.command("docmanager:save")
    lab.page.reload()
    lab.wait_for_kernel()
    lab.run("net(torch.ones(6)); net(torch.ones(6).double());")
    lab.run("%inspect off")
    expect(lab.page.locator(".ci-dashboard .ci-totals")).to_contain_text("3 calls")
    explorer = lab.run("inspector.explore(torch.cos, torch.ones(4))")
    explorer.locator(".widget-dropdown", has_text="backend").locator("select").select_option(
        "eager"
    )
    explorer.get_by_role("button", name="Run", exact=True).click()
    expect(explorer).to_contain_text("will hit", timeout=SLOW)
    recording, explored = saved(lab, tmp_path)
    assert "3 calls" in recording and not re.search("live|so far", recording.partition("<img")[0])
    assert "1 call" in explored

    # Without its signature the notebook is untrusted, and loses all styles.
    notebook = json.loads((tmp_path / "test.ipynb").read_text())
    notebook["metadata"]["from_someone_else"] = True
    (tmp_path / "test.ipynb").write_text(json.dumps(notebook))
    lab.page.evaluate(f"async () => {{ await {KERNEL}.shutdown() }}")
    lab.page.reload()
    findings = lab.page.locator(".ci-snapshot").first.locator(".ci-finding")
    expect(findings).to_have_count(2)
    first, second = (each.bounding_box() for each in findings.all())
    assert second["y"] >= first["y"] + first["height"]
    expect(lab.page.locator(".ci-snapshot").last).to_contain_text("1 call")


def test_keys_searches_and_a_narrow_window(lab, tmp_path):
    page, cell = lab.page, lab.run(CELL)
    graph = cell.locator(".ci-pane[data-shows=aten]")
    for _ in range(2):
        graph.get_by_role("button", name="Search").click()
        page.keyboard.type("erf_2")
        page.keyboard.press("Enter")
        expect(graph.locator(".ci-trail b")).to_have_text("2")
        page.keyboard.press("Backspace")
        expect(graph.locator(".ci-group")).to_have_count(3)

    cell.get_by_role("button", name="Call 1: compile").click()
    expect(cell.get_by_role("tab", name="Diff")).to_contain_text("0/0 → 0/1")
    cells = page.locator(".jp-Notebook .jp-Cell")
    count = cells.count()
    page.keyboard.press("b")
    with page.expect_response(lambda each: each.request.method == "PUT" and "ipynb" in each.url):
        page.keyboard.press("Control+s")
    assert cells.count() == count, "a plain key reached the notebook"

    page.set_viewport_size({"width": 800, "height": 1300})
    expect(cell.locator(".ci-pane")).to_have_count(2)
    assert min(each.bounding_box()["width"] for each in cell.locator(".ci-pane").all()) >= 280

    cell.get_by_role("button", name="Call 1: compile").click()
    page.keyboard.press("Shift+Enter")
    expect(cells).to_have_count(count + 1)
    expect(cell.locator(".ci-dashboard .ci-totals")).to_contain_text("3 hits")


def test_a_cell_awaits_in_a_real_kernel(lab):
    cell = lab.run("%%inspect\nimport asyncio\nawait asyncio.sleep(0.01)\nnet(torch.ones(4));")
    expect(cell.locator(".ci-dashboard .ci-totals")).to_contain_text("1 call")
