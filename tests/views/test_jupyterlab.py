"""The dashboard in a real JupyterLab. The tests share one server, notebook and kernel."""

import re

import pytest
from playwright.sync_api import expect
from view_browser import SLOW, Watched, jupyterlab, needs_controls

pytestmark = [pytest.mark.browser, pytest.mark.portable, pytest.mark.notebook, pytest.mark.slow]

SETUP = """%load_ext inspector
import pathlib, time
import numpy as np, pytensor, pytensor.tensor as pt, torch
import inspector"""

MAIN = """%%inspect -o rec
@torch.compile
def wave(signal):
    return signal.sin() + 1
for n in (4, 4, 6):
    wave(torch.ones(n))
v = pt.dvector("v")
f = pytensor.function([v], pt.exp(v).sum(), mode="PYTORCH")
f(np.zeros(3)); f(np.ones(3))"""

NESTED = """%%inspect
class Block(torch.nn.Module):
    def forward(self, h):
        return h + h.tanh().erf()
net = torch.nn.Sequential(Block(), Block(), Block())
torch.compile(net, backend="aot_eager")(torch.ones(4));"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def session(browser, folder):
    watched = Watched(browser)
    with jupyterlab(folder, watched.page) as lab:
        lab.run(SETUP)
        yield lab, watched


@pytest.fixture
def lab(session):
    lab, watched = session
    yield lab
    complaints, watched.complaints[:] = list(watched.complaints), []
    assert complaints == []


@pytest.fixture(scope="module")
def main(session):
    return session[0].run(MAIN)


def pane(cell, shows):
    return cell.locator(f".ci-pane[data-shows={shows}]")


def segment(cell, name):
    return cell.get_by_role("button", name=name)


def test_the_main_cell_shows_its_calls_and_explains_the_recompile(lab, main):
    dashboard = main.locator(".ci-dashboard")
    expect(dashboard).to_have_count(1)
    expect(dashboard.locator(".ci-totals")).to_contain_text("5 calls")
    hints = dashboard.locator(".ci-segment").evaluate_all("all => all.map(each => each.title)")
    assert [hint.split()[-1] for hint in hints] == ["compile", "hit", "recompile", "compile", "hit"]
    expect(main.locator("img.ci-image")).to_be_hidden()
    segment(main, "Call 2: hit").click()
    expect(dashboard.locator(".ci-called")).to_contain_text("hit the cache")
    segment(main, "Call 3: recompile").click()
    cause = dashboard.locator(".ci-causes tbody td")
    expect(cause).to_have_text([re.compile("signal"), "4", "6", re.compile(r"In\[\d\] line 4")])
    pane(main, "aten").locator("[data-node=sin]").click()
    expect(dashboard.locator(".ci-focus")).to_contain_text("rec.compilations[1].stages['aten']")
    expect(dashboard.locator(".ci-focus")).to_contain_text("aten::sin(Tensor self)")
    expect(pane(main, "source").locator(".ci-lit")).to_contain_text("signal.sin() + 1")
    expect(pane(main, "kernels").locator(".ci-lit", has_text=".sin()").first).to_be_in_viewport()
    expect(pane(main, "kernels").locator(".ci-caption")).to_contain_text("sin")


def test_a_pytensor_node_and_its_kernel_light_each_other(lab, main):
    segment(main, "Call 4: compile").click()
    exp = pane(main, "rewritten").get_by_role("button", name=re.compile("^Exp"))
    exp.click()
    kernel_line = pane(main, "kernels").locator(".ci-lit", has_text=re.compile(r"exp\w*\(")).first
    expect(kernel_line).to_be_visible()
    kernel_line.click()
    expect(exp).to_have_attribute("aria-pressed", "false")
    expect(exp).to_have_class(re.compile("ci-lit"))
    # The line selects the whole kernel if the disk cache was filled outside a recording.
    selected = re.compile("aten.exp.default in inductor|a launch in kernels")
    expect(main.locator(".ci-focus")).to_contain_text(selected)


def test_rewrites_are_stepped_through_and_python_shares_the_step(lab):
    cell = lab.run(
        "%%inspect -o stepped\nu = pt.dvector('u')\n"
        "pytensor.function([u], pt.log(1 + u), mode=inspector.mode(backend='eager'))([1.0]);"
    )
    lab.run("stepped.view('stages').selection = {'step': 0}")
    expect(cell.locator(".ci-position")).to_contain_text("Step 1 of")
    cell.get_by_role("option", name="local_log1p").click()
    expect(cell.locator("[data-side=after] .ci-added", has_text="Log1p")).to_be_visible()
    expect(cell.locator(".ci-stepper .ci-row.ci-lit")).to_contain_text("pt.log(1 + u)")
    lab.page.keyboard.press("ArrowLeft")
    expect(cell.locator(".ci-says").last).not_to_contain_text("local_log1p")
    number = int(cell.get_by_role("slider").input_value())
    expect(lab.run("print(stepped.view('stages').selection['step'] + 100)")).to_contain_text(
        str(number + 100)
    )


def test_the_diff_shows_the_entry_missed_or_any_other(lab, main):
    segment(main, "Call 3: recompile").click()
    main.get_by_role("tab", name="Diff").click()
    diff = main.get_by_role("tabpanel")
    expect(diff.get_by_role("row", name="signal f32").first).to_contain_text(
        re.compile(r"f32\[4\]")
    )
    diff.get_by_label("Compare from").select_option(index=2)
    expect(diff).to_contain_text("removed")
    main.get_by_role("tab", name="Graph").click()


def test_python_sets_and_reads_the_selection(lab, main):
    cell = lab.run('calls = rec.view("calls")\ndisplay(calls, rec.view("stages"))')
    lab.run(
        'calls.selection = dict(compilation=rec.compilations[0].id, stage="dynamo", node="sin")'
    )
    expect(pane(cell, "dynamo").locator(".ci-chosen")).to_have_attribute("data-node", "sin")
    expect(segment(main, "Call 1: compile")).to_have_attribute("aria-pressed", "true")
    pane(cell, "source").locator(".ci-mapped", has_text="sin").click()
    expect(main.locator(".ci-focus")).to_contain_text("line 4")
    expect(lab.run('calls.selection["line"]').locator(".jp-OutputArea-output")).to_have_text("4")


def test_groups_open_and_search_looks_inside_closed_ones(lab):
    graph = pane(lab.run(NESTED), "aten")
    expect(graph.locator(".ci-group")).to_have_count(3)
    graph.locator(".ci-group").first.click()
    expect(graph.locator("[data-node=tanh]")).to_be_visible()
    graph.locator(".ci-trail button").click()
    expect(graph.locator(".ci-group")).to_have_count(3)
    graph.get_by_role("button", name="Search").click()
    lab.page.keyboard.type("erf_2")
    lab.page.keyboard.press("Enter")
    expect(graph.locator(".ci-chosen")).to_have_attribute("data-node", "erf_2")
    expect(graph.locator(".ci-trail b")).to_have_text("2")
    graph.locator(".ci-chosen").focus()
    lab.page.keyboard.press("ArrowDown")
    lab.page.keyboard.press("Enter")
    expect(graph.locator(".ci-chosen")).to_have_attribute("data-node", "add_2")


def test_a_layout_can_be_stopped_and_gives_way_to_the_text(lab):
    graph = pane(lab.run(NESTED.replace(".erf()", ".erf().cos().exp()")), "aten")
    expect(graph.locator(".ci-group")).to_have_count(3)
    lab.run(
        "from inspector.views import requests as handler\n"
        "usual = handler.lay_out\n"
        "handler.lay_out = lambda dot, stop: stop.wait(60) and usual(dot, stop)"
    )
    try:
        graph.locator(".ci-group").first.click()
        graph.get_by_role("button", name="Stop the layout").click()
        expect(graph.locator(".ci-notice")).to_contain_text("The layout was stopped")
        expect(graph.locator(".ci-text")).to_contain_text("aten.erf")
    finally:
        lab.run("handler.lay_out = usual")


@needs_controls
def test_explore_forecasts_runs_and_adds_to_its_lanes(lab):
    cell = lab.run("inspector.explore(lambda signal: signal.cos(), torch.ones(4))")
    run = cell.get_by_role("button", name="Run", exact=True)
    cell.locator(".widget-dropdown", has_text="backend").locator("select").select_option("eager")
    expect(cell).to_contain_text("will compile")
    run.click()
    expect(cell).to_contain_text("will hit", timeout=SLOW)
    cell.locator("input[type=number]").fill("6")
    expect(cell).to_contain_text("will recompile")
    run.click()
    expect(segment(cell, "Call 2: recompile")).to_have_attribute("aria-pressed", "true")
    expect(pane(cell, "dynamo").locator("[data-node=cos]")).to_be_visible()


def test_a_long_cell_shows_what_is_being_compiled(lab, folder):
    cell = lab.start(
        "%%inspect\n"
        "def patient(graph, inputs):\n"
        "    while not pathlib.Path('go').exists():\n"
        "        time.sleep(0.05)\n"
        "    return graph\n"
        "def slow(x):\n"
        "    return x * 2\n"
        "torch.compile(slow, backend=patient)(torch.ones(2));"
    )
    try:
        expect(cell.locator(".ci-compiling")).to_have_text(
            re.compile(r"Compiling slow for [3-9] s")
        )
    finally:
        (folder / "go").touch()
    lab.finish(cell)
    expect(cell.locator(".ci-dashboard")).to_have_count(1)
    expect(cell.locator(".ci-dashboard .ci-totals")).to_contain_text("1 call")


def test_the_trials_of_a_search_show_as_they_end(lab, folder):
    cell = lab.start(
        "def waiting(graph, inputs):\n"
        "    while not pathlib.Path('tune').exists():\n"
        "        time.sleep(0.05)\n"
        "    raise KeyboardInterrupt\n"
        "inspector.tune(torch.compile(lambda x: x * 3, backend=waiting), torch.ones(2))"
    )
    try:
        expect(cell.locator(".ci-tuning")).to_contain_text("Trying present settings")
        expect(cell.locator(".ci-trials tr", has_text="eager")).to_contain_text("none")
    finally:
        (folder / "tune").touch()
    lab.finish(cell)
    expect(cell.locator(".ci-dashboard")).to_have_count(1)
    expect(cell.get_by_role("tabpanel")).to_contain_text("The search was interrupted")


def test_inspect_on_updates_one_dashboard_across_cells(lab):
    dashboard = lab.run("%inspect on").locator(".ci-dashboard")
    expect(dashboard).to_contain_text("Waiting for a compiled call")
    lab.run("twice = torch.compile(lambda x: x.abs() * 2, backend='eager'); twice(torch.ones(2));")
    expect(dashboard.locator("[data-node]", has_text="abs")).to_be_visible()
    lab.run("for _ in range(500): twice(torch.ones(2))")
    expect(dashboard.locator(".ci-track")).to_contain_text("hit × 500")
    lab.run("%inspect off")
    expect(dashboard.locator(".ci-totals")).not_to_contain_text("live")


def test_the_cache_tab_counts_hits_as_they_come_and_answers_a_shape(lab):
    dashboard = lab.run("%inspect on").locator(".ci-dashboard")
    lab.run(
        "grow = torch.compile(lambda x: x.cosh(), backend='eager')\n"
        "for n in (4, 6): grow(torch.ones(n))"
    )
    dashboard.get_by_role("tab", name="Cache").click()
    hits = dashboard.locator("[data-row]").first.locator(".ci-cost").first
    expect(hits).to_have_text("0")
    # JupyterLab would take a digit for a shortcut that changes the cell's type.
    dashboard.get_by_label("Shape of x").press_sequentially("1")
    answer = dashboard.locator(".ci-answer")
    expect(answer).to_contain_text("sizes 0 and 1 get entries of their own")
    lab.run("for _ in range(70): grow(torch.ones(9))")
    expect(hits).to_have_text("70")
    lab.run("grow(torch.ones(1))\n%inspect off")
    expect(answer).to_contain_text(re.compile(r"Entry \d+/2 serves it"))
    oldest = dashboard.locator("[data-row]").last
    oldest.locator("td").first.click()
    expect(oldest.get_by_role("button")).to_have_attribute("aria-pressed", "true")


def test_a_large_trace_shows_before_and_after_as_linked_panes(lab):
    cell = lab.run(
        "layers = torch.nn.Sequential(*(torch.nn.SiLU() for _ in range(45)))\n"
        "inspector.trace(layers, torch.ones(2), decompose=True)"
    )
    pane(cell, "before").locator(".ci-op").nth(1).click()
    expect(cell.locator(".ci-focus")).to_contain_text("stage_1.before.node('silu_1')")
    expect(cell.locator(".ci-pane").last.locator(".ci-op.ci-lit")).not_to_have_count(0)


def test_a_cell_without_compiled_calls_says_how_to_start(lab):
    dashboard = lab.run("%%inspect\n1 + 1").locator(".ci-dashboard")
    expect(dashboard).to_contain_text("No compiled function was called")
    expect(dashboard).to_contain_text("@torch.compile")


def test_a_profile_that_comes_later_shades_the_open_panes(lab):
    cell = lab.run(NESTED)
    graph = pane(cell, "aten")
    graph.locator(".ci-group").first.click()
    expect(graph.locator("[data-node=tanh]")).to_be_visible()
    lab.run(
        "from inspector import Profile, Timing, last\n"
        "ids = [each.id for each in last().compilations]\n"
        "at = last().compilations[-1].stages['aten'].node('tanh').location\n"
        "spent = [Timing('tanh', at, 0.25, compilation=each, stage='aten') for each in ids]\n"
        "timed = Profile('f', 1.0, kernels=spent, lines=spent[:1], compilations=ids)\n"
        "last()._journal.profiles = [timed]\n"
        "last()._shown().refresh()"
    )
    expect(graph.locator("[data-node=tanh] .ci-share")).to_have_text("25%")
    expect(pane(cell, "source").locator(".ci-share")).to_have_text("25%")


def test_tabs_open_and_say_that_they_wait_while_the_kernel_is_busy(lab):
    cell = lab.run(NESTED)
    expect(pane(cell, "aten").locator(".ci-group")).to_have_count(3)
    lab.run(
        "shown = inspector.last()._shown()\n"
        "for widget in shown._widgets: widget._reply = lambda *_: None"
    )
    pane(cell, "aten").locator(".ci-input").click()
    expect(cell.locator(".ci-focus")).to_have_text("Waiting for the kernel…", timeout=15_000)
    lab.run("shown._handler.revise(); shown.refresh()")
    for name in ("Guards", "Time"):
        cell.get_by_role("tab", name=name).click()
        expect(cell.get_by_role("tabpanel")).to_have_text("Waiting for the kernel…", timeout=15_000)


def test_a_proven_fix_shows_its_diff_and_its_button_adds_a_cell_that_works(lab):
    lab.run(
        "@torch.compile(backend='eager')\ndef clip(x):\n    if x.sum() > 1:  # <b>long</b>\n"
        "        x = x / 2\n    return x + 1"
    )
    # Whether the edit pays depends on the machine's speed, which no test may.
    lab.run("import inspector.fixing.gains as gains; gains.loss = lambda *_: ''")
    cell = lab.run("%%inspect --fix\nclip(torch.ones(3)); clip(torch.zeros(3));")
    proof = cell.locator(".ci-dashboard .ci-proof")
    expect(proof).to_contain_text("3 graphs became 1, 1 break became 0, same results")
    expect(proof.locator("del").first).to_contain_text("if x.sum() > 1:  # <b>long</b>")
    expect(cell.locator(".ci-dashboard .ci-finding")).to_contain_text("proven")
    expect(cell).not_to_contain_text("Looking for fixes")
    cells = lab.page.locator(".jp-Notebook .jp-Cell")
    count = cells.count()
    proof.get_by_role("button", name="Put the fix in a new cell").click()
    expect(cells.nth(count)).to_contain_text("torch.where(x.sum() > 1, x / 2, x)")
    # Were the old cell still the active one, this would start the whole search again.
    expect(cells.nth(count)).to_have_class(re.compile("jp-mod-active"), timeout=10_000)
    expect(cells.nth(count)).to_be_in_viewport()
    # One untrusted cell would leave the whole notebook unsigned when it is saved.
    assert lab.page.evaluate("jupyterapp.shell.currentWidget.content.activeCell.model.trusted")
    lab.page.keyboard.press("Control+Enter")
    lab.finish(cells.nth(count))
    again = lab.run("%%inspect\nclip(torch.ones(3)); clip(torch.zeros(3));")
    totals = again.locator(".ci-dashboard .ci-totals")
    expect(totals).to_contain_text(re.compile("1 hit.*1 compile"))


def test_a_dashboard_is_not_live_once_its_kernel_has_died(lab, main):
    dashboard = lab.run("%inspect on").locator(".ci-dashboard")
    lab.run("torch.compile(lambda x: x.neg(), backend='eager')(torch.ones(2));")
    expect(dashboard.get_by_text("● live")).to_be_visible()
    lab.start("import os; os._exit(1)")
    lab.page.locator(".jp-Dialog-button").click()
    expect(dashboard).to_contain_text("The kernel that made this has stopped")
    expect(dashboard.get_by_text("● live")).to_be_hidden()
    lab.wait_for_kernel()


def test_a_saved_notebook_shows_totals_findings_and_a_picture_without_its_kernel(lab, main):
    waiting = lab.run("%load_ext inspector\n%inspect on").locator(".ci-dashboard")
    expect(waiting).to_contain_text("Waiting for a compiled call")
    lab.command("docmanager:save")
    lab.page.evaluate("() => window.jupyterapp.serviceManager.sessions.shutdownAll()")
    expect(waiting).to_contain_text("The kernel that made this has stopped")
    lab.page.reload()
    still = lab.page.locator(".ci-root", has_text="5 calls")
    expect(still.locator(".ci-finding").first).to_contain_text("signal")
    expect(still.locator("img")).to_be_visible()
    assert still.locator("img").evaluate("image => image.naturalWidth") > 0
    expect(lab.page.get_by_text("model not found").first).to_be_hidden()
    expect(lab.page.locator(".ci-root", has_text="501 calls")).to_be_visible()
