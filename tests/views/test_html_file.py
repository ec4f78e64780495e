"""The HTML file with no kernel and no network, and the Voilà page."""

import re
import runpy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from view_browser import SLOW, voila
from view_samples import HOSTILE, blocks, compilation, hostile, journal, op, profiled, stage, tangle

import inspector
from inspector.model import Break, BreakKind, Call, Journal, Outcome, Stage, Trial, Tuning
from inspector.views import static_copy
from inspector.views.graph import layout
from inspector.views.graph.listing import Listing
from inspector.views.requests import RequestHandler

pytestmark = [pytest.mark.browser, pytest.mark.portable, pytest.mark.slow]


@pytest.fixture
def show(page, tmp_path):
    def open_file(recorded):
        rec = (
            recorded if isinstance(recorded, inspector.Recording) else inspector.Recording(recorded)
        )
        rec.to_html(tmp_path / "out.html")
        page.context.set_offline(True)
        page.goto((tmp_path / "out.html").as_uri())

    return open_file


def tab(page, name):
    page.get_by_role("tab", name=name).click()
    return page.get_by_role("tabpanel")


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def step(total, signal):
    total.add_(signal.sin())
    if total.sum() > 0:
        return total * 2
    return total


def test_every_tab_works_offline(page, show):
    compiled = torch.compile(step, backend="aot_eager")
    with inspector.record() as rec, Passing():
        for size in (4, 4, 6):
            compiled(torch.ones(size), torch.ones(size))
    show(rec)
    expect(page.locator(".ci-totals")).to_contain_text("3 calls")
    page.get_by_role("button", name="Call 3: recompile").click()
    source = page.locator("[data-shows=source]")
    expect(source.locator(".ci-mapped", has_text="total.sum() > 0")).to_contain_text("graph break")
    source.locator(".ci-mapped", has_text="total.add_").click()
    expect(page.locator("[data-shows=aten] [data-node=sin]")).to_have_class(re.compile("ci-lit"))
    expect(tab(page, "Diff")).to_contain_text("f32[4]")
    expect(tab(page, "Guards")).to_contain_text("Symbolic sizes")
    expect(tab(page, "Breaks")).to_contain_text("branch on data")
    expect(tab(page, "Dispatch")).to_contain_text("Passing")
    expect(tab(page, "Time").locator(".ci-bar").first).to_be_visible()
    schemas = tab(page, "Schemas")
    expect(schemas).to_contain_text("writes the input total")
    schemas.get_by_role("button", name="add_").click()
    expect(page.locator("[data-shows=dynamo] .ci-chosen")).to_contain_text("add_")


def layer(x, w):
    product = x @ w
    return product.sin()


def test_the_profile_opens_first_sorts_and_leads_to_shaded_panes(page, show):
    show(inspector.profile(layer, torch.ones(256, 128), torch.ones(128, 64)))
    panel = page.get_by_role("tabpanel")
    expect(panel.locator(".ci-verdict")).to_contain_text("eager")
    expect(panel.locator(".ci-pair", has_text="x @ w").locator(".ci-measure")).to_have_count(2)
    expect(panel.get_by_role("img", name="Memory over the eager call")).to_be_visible()
    first = panel.locator(".ci-kernels tbody tr").first
    panel.get_by_role("button", name="FLOPs").click()
    expect(first).to_contain_text("mm")
    panel.get_by_role("button", name="FLOPs").click()
    first.get_by_role("button", name="fused_sin").click()
    line = page.locator("[data-shows=source] .ci-mapped", has_text="product.sin()")
    expect(line).to_have_class(re.compile("ci-lit"))
    expect(line).to_have_attribute("style", re.compile("--ci-heat"))


def test_lines_and_boxes_show_their_share_of_the_call(page, show):
    show(profiled(2))
    page.get_by_role("tab", name="Graph").click()
    expect(page.locator("[data-shows=source] .ci-share")).to_have_text(["10%", "5%"])
    expect(page.locator(".ci-box .ci-share")).to_have_text(["10%", "5%"])


def test_a_link_out_of_a_long_tab_brings_the_panes_into_view_and_keeps_the_keys(page, show):
    page.set_viewport_size({"width": 1000, "height": 500})
    show(profiled(60))
    # A notebook goes on below the dashboard.
    page.add_style_tag(content="body { padding-bottom: 2000px !important }")
    link = page.locator(".ci-kernels tbody button").last
    link.evaluate("link => link.scrollIntoView()")
    link.click()
    expect(page.locator("[data-shows=source] .ci-lit")).to_be_in_viewport(timeout=5000)
    expect(page.get_by_role("tab", name="Graph")).to_be_in_viewport()
    expect(page.get_by_role("tab", name="Graph")).to_be_focused()


def test_the_notes_below_the_panes_are_of_the_stages_on_show(page, show):
    noted = Stage("bytecode", "return graph(x)", [], note="`graph` is the compiled graph.")
    others = (stage([op("sin", "x")], name) for name in ("dynamo", "aten", "kernels"))
    show(journal(compilation(*others, noted)))
    below = page.locator(".ci-focus")
    expect(below).to_contain_text("Click a line")
    expect(below).not_to_contain_text("compiled graph", timeout=5000)
    page.get_by_label("What this pane shows").first.select_option("bytecode")
    expect(below.locator("code")).to_have_text("graph", timeout=5000)


def test_a_wide_graph_opens_on_its_first_operation(page, show):
    unused = [f"size_of_a_cached_tensor_{n}" for n in range(12)]
    show(journal(compilation(stage([op("sin", "x")], inputs=(*unused, "x")))))
    expect(page.locator("[data-node=sin]").first).to_be_in_viewport(timeout=5000)


def test_the_kernels_keep_their_order_across_tabs(page, show):
    show(profiled(12))
    page.get_by_role("button", name="FLOPs").click()
    page.locator(".ci-kernels tbody button").first.click()
    expect(page.locator("[data-shows=source] .ci-lit")).to_contain_text("# 11")
    panel = tab(page, "Profile")
    expect(panel.locator(".ci-kernels tbody tr").first).to_contain_text("line 12", timeout=5000)
    expect(panel.locator("[aria-sort=descending]")).to_have_text("FLOPs")


def test_the_kernels_fit_a_notebook_of_800_px(page, show):
    page.set_viewport_size({"width": 650, "height": 900})
    show(profiled(3))
    expect(page.locator(".ci-kernels")).to_be_visible()
    assert page.get_by_role("tabpanel").evaluate("tab => tab.scrollWidth <= tab.clientWidth")


def test_lines_lead_across_a_graph_break_and_causes_lead_to_lines(page, show):
    compiled = torch.compile(step, backend="eager")
    with inspector.record() as rec:
        for size in (4, 6):
            compiled(torch.ones(size), torch.ones(size))
    show(rec)
    page.get_by_role("button", name="Call 1: compile").click()
    source, entry = page.locator("[data-shows=source]"), page.get_by_label("Compilation")
    expect(entry).to_have_value("0/0")
    source.locator(".ci-row", has_text="total * 2").first.click()
    expect(entry).to_have_value("1/0", timeout=5000)
    expect(source.locator(".ci-lit")).to_contain_text("total * 2")
    page.keyboard.press("ArrowUp")
    expect(entry).to_have_value("0/0")
    expect(source.locator(".ci-lit")).to_contain_text("total.sum() > 0")
    page.get_by_role("button", name="Call 2: recompile").click()
    page.locator(".ci-causes").get_by_role("button").first.click()
    expect(source.locator(".ci-lit")).to_contain_text("total.add_")
    expect(entry).to_have_value("0/1")


def test_the_arrows_go_on_from_what_a_search_found(page, show):
    show(journal(compilation(blocks(3))))
    page.get_by_role("button", name="Search").click()
    page.keyboard.type("sin2")
    page.keyboard.press("Enter")
    expect(page.locator("[data-node=sin2]")).to_be_focused(timeout=5000)
    page.keyboard.press("ArrowDown")
    expect(page.locator("[data-node=add2]")).to_be_focused()


def test_the_list_of_compilations_has_a_label_when_none_is_shown(page, show):
    made = journal(compilation(blocks(1)))
    made.calls.add(Call("f", Outcome.EAGER))
    show(made)
    page.get_by_role("button", name="Call 2: eager").click()
    chosen = page.get_by_label("Compilation").locator("option:checked")
    expect(chosen).to_have_text("choose a compilation", timeout=5000)


def test_a_page_of_text_that_is_missing_says_so_wherever_it_is_scrolled_to(page, show, monkeypatch):
    monkeypatch.setattr(Listing, "pages", ())
    show(profiled(150))
    source = tab(page, "Graph").locator("[data-shows=source] .ci-text")
    expect(source.locator(".ci-message")).to_be_in_viewport()
    source.evaluate("text => text.scrollTo(0, 2000)")
    expect(source.locator(".ci-message")).to_be_in_viewport(timeout=5000)


def test_a_long_profile_does_not_take_over_a_saved_notebook(page):
    handler = RequestHandler(profiled(300))
    copy = static_copy.bundle(handler, handler.overview(), "dashboard", {"compilation": "0/0"}, "a")
    page.set_content(copy["text/html"])
    assert page.locator(".ci-snapshot").bounding_box()["height"] < 1300


def test_a_failed_compile_shows_its_error_once(page, show):
    with inspector.record() as rec, pytest.raises(Exception, match="branching"):
        torch.compile(step, backend="eager", fullgraph=True)(torch.ones(4), torch.ones(4))
    show(rec)
    expect(page.locator("[data-shows=source]")).to_be_visible()
    expect(page.locator(".ci-failure:visible")).to_have_count(1, timeout=5000)


def test_a_lines_share_and_its_badge_do_not_cover_each_other(page, show):
    made = profiled(1)
    made.compilations[0].sources["model.py"][0] += " and so on" * 30
    made.add_break(Break(BreakKind.OTHER, "why", made.profiles[0].lines[0].location))
    show(made)
    chips = tab(page, "Graph").locator(".ci-row .ci-chip")
    expect(chips).to_have_count(2)
    share, badge = (each.bounding_box() for each in chips.all())
    assert share["x"] + share["width"] <= badge["x"]
    expect(chips.last).to_be_in_viewport()


def test_pytensors_rewrites_are_listed(page, show):
    import pytensor
    import pytensor.tensor as pt

    v = pt.dvector("v")
    with inspector.record() as rec:
        outputs = [pt.log(1 + v), pytensor.grad((v**2).sum(), v)]
        pytensor.function([v], outputs, mode=inspector.mode(backend="eager"))(np.ones(2))
    show(rec)
    page.set_viewport_size({"width": 800, "height": 900})
    listed = tab(page, "Rewrites")
    listed.get_by_role("option", name="log1p").click()
    expect(listed.locator(".ci-step-code ins")).to_contain_text("Log1p(v)")
    assert listed.evaluate("panel => panel.scrollWidth") < 800


def test_ten_thousand_nodes_can_be_browsed(page, show):
    graph = tangle(10_000)
    for node in graph.nodes[1:]:
        node.inputs = node.inputs[:1]
    show(journal(compilation(graph)))
    for _ in range(2):
        page.locator(".ci-group").nth(2).click()
    expect(page.locator(".ci-trail > *")).to_have_count(3)
    page.get_by_role("button", name="Search").click()
    page.keyboard.type("n9876")
    page.locator(".ci-match").first.click()
    expect(page.locator(".ci-chosen")).to_be_in_viewport()
    assert page.locator(".ci-box").count() < 300
    page.get_by_role("button", name="Show as text").click()
    expect(page.locator(".ci-row.ci-lit")).to_contain_text("n9876 =")
    expect(page.locator(".ci-row.ci-lit")).to_be_in_viewport()
    assert page.locator(".ci-row").count() <= 600


def test_a_graph_zooms_pans_and_fits(page, show):
    show(journal(compilation(blocks(12))))
    canvas, first = page.locator(".ci-canvas"), page.locator("[data-node=x]")
    before = first.bounding_box()
    page.get_by_role("button", name="Zoom in").click()
    zoomed = first.bounding_box()
    assert zoomed["width"] > before["width"]
    canvas.hover()
    page.mouse.down()
    page.mouse.move(zoomed["x"], canvas.bounding_box()["y"] + 20)
    page.mouse.up()
    assert first.bounding_box()["y"] < zoomed["y"] - 50
    expect(page.locator(".ci-trail")).to_be_hidden()
    page.get_by_role("button", name="Fit the graph").click()
    expect(first).to_be_in_viewport()
    expect(page.locator("[data-node=output]")).to_be_in_viewport()


def test_hostile_text_stays_text(page, show):
    show(hostile())
    page.locator(".ci-box.ci-failed").click()
    expect(page.locator(".ci-focus")).to_contain_text(HOSTILE)
    expect(page.locator(".ci-row.ci-lit")).to_contain_text(HOSTILE)
    expect(page.locator(".ci-lane-name")).to_have_text(HOSTILE)
    for name in ("Diff", "Guards", "Breaks", "Time"):
        expect(tab(page, name)).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)


def test_a_layout_that_timed_out_gives_way_to_the_text(page, show, monkeypatch):
    monkeypatch.setattr(layout, "_cache", OrderedDict())
    monkeypatch.setattr(layout, "TIMEOUT", -1)
    show(journal(compilation(blocks(2))))
    expect(page.locator(".ci-notice")).to_contain_text("took more than")
    expect(page.locator(".ci-text")).to_contain_text("mm0 =")


def test_the_dashboard_notebook_runs_under_voila(page, tmp_path, request):
    with voila(tmp_path, request.config.rootpath / "notebooks/dashboard.ipynb") as address:
        page.goto(address, timeout=SLOW)
        calls = page.locator("[data-panel=calls]")
        expect(calls.locator(".ci-segment").first).to_be_visible(timeout=SLOW)
        calls.locator(".ci-compile").first.click()
        stages = page.locator("[data-panel=stages]")
        expect(stages.get_by_label("Compilation")).to_have_value("0/0")
        stages.locator(".ci-box.ci-op").first.click()
        expect(page.get_by_text("Python sees")).to_contain_text("'node'")


def test_a_file_of_an_open_recording_is_not_live(page, show):
    made = journal(compilation(blocks(1)))
    made.live, made.compiling = True, {"later": 0.0}
    show(made)
    expect(page.locator(".ci-totals")).to_contain_text("so far")
    expect(page.locator(".ci-summary")).not_to_contain_text(re.compile("live|Compiling"))
    show(Journal(live=True))
    expect(page.locator(".ci-summary")).to_contain_text("No compiled function was called")


def test_a_click_zooms_the_flame_chart_in_on_a_phase(page, show):
    with inspector.record() as rec:
        torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(torch.ones(2))
    show(rec)
    chart = tab(page, "Time").locator(".ci-flame")
    bar = chart.get_by_role("button", name="guards").first
    whole = chart.bounding_box()["width"]
    assert bar.bounding_box()["width"] < 0.7 * whole
    bar.click()
    assert bar.bounding_box()["width"] > 0.9 * whole


def test_the_source_pane_folds_what_is_not_kept_and_still_selects_lines(page, show, tmp_path):
    gap = "# A remark.\n" * 450
    text = f"def first(x):\n    return x.sin()\n{gap}def second(x):\n    return first(x) * 2\n{gap}"
    (tmp_path / "job.py").write_text(text)
    with inspector.record() as rec:
        second = runpy.run_path(str(tmp_path / "job.py"))["second"]
        torch.compile(second, backend="eager")(torch.ones(2))
    show(rec)
    source = page.locator("[data-shows=source]")
    expect(source.locator(".ci-gap")).to_have_text([re.compile("450 lines left out")] * 2)
    rows = [each.bounding_box()["y"] for each in source.locator(".ci-row").all()]
    assert sorted(y - min(rows) for y in rows) == [0, 20, 40, 60, 80, 100]
    source.locator("[data-line='454']").click()
    expect(page.locator(".ci-details")).to_contain_text("job.py line 454")


def test_the_values_tab_opens_first_and_its_nodes_share_the_selection(page, show):
    def faulty(module, _):
        for node in module.graph.find_nodes(op="call_method", target="cos"):
            node.target = "sin"
        module.recompile()
        return module

    def wave(x):
        shifted = x + 1
        bent = shifted.cos()
        return bent * 2

    with inspector.record(check=True) as rec:
        torch.compile(wave, backend=faulty)(torch.ones(4))
    show(rec)
    panel = page.get_by_role("tabpanel")
    expect(panel.locator(".ci-pair", has_text="error jumps here")).to_contain_text("shifted.cos()")
    expect(panel.locator(".ci-workaround")).to_contain_text("run_eagerly")
    expect(panel.locator(".ci-chart")).to_have_count(0)
    panel.get_by_role("button", name="shifted", exact=True).click()
    tab(page, "Graph")
    expect(page.locator("[data-shows=source] .ci-lit")).to_contain_text("shifted = x + 1")


def test_the_number_of_calls_moves_the_winner_and_a_trial_shows_its_kernels(page, show):
    trials = [
        Trial({}, 10.0, 2e-3, 9, name="plain torch.compile", kernels={"fused: add": 2}),
        Trial({"compile": False}, 0.0, 3e-3, 5, name="eager", code="# eager", spread=(0.6, 0.7)),
        Trial({"x": True}, 30.0, 1e-3, 7, name="quick", code=HOSTILE, spread=(1.9, 2.1)),
        Trial({"y": True}, name="broken", problem=f"it raises {HOSTILE}"),
    ]
    trials[2].kernels = {"template: mm": 1}
    show(Journal(tunings=[Tuning("step", trials, chosen=2)]))
    panel = page.get_by_role("tabpanel")
    verdict, code = panel.locator(".ci-verdict:visible"), panel.locator(".ci-pasteable:visible pre")
    expect(verdict).to_contain_text("with quick: 2.00×")
    expect(code).to_have_text([HOSTILE])
    expect(panel.locator(".ci-details:visible ins")).to_have_text("template: mm")
    panel.get_by_role("slider").press("Home")
    expect(verdict).to_contain_text("Do not compile step")
    expect(code).to_have_text(["# eager"])
    panel.get_by_role("button", name="memory").click()
    expect(panel.locator(".ci-trials .ci-link")).to_have_text(
        ["plain torch.compile", "quick", "eager", "broken"]
    )
    panel.locator(".ci-trials").get_by_role("button", name="broken").press("Enter")
    expect(panel.locator(".ci-details:visible")).to_contain_text(f"It raises {HOSTILE[:12]}")
