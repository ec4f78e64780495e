"""Stepping through a compile by mouse and keyboard, in the HTML file."""

import re

import pytest
import torch
from playwright.sync_api import expect

import inspector

pytestmark = [pytest.mark.browser, pytest.mark.portable, pytest.mark.slow]


def update(x, w):
    x.add_(1)
    return x @ w + w[0]


def many_views(x):
    return [x[row].view(2, 2) for row in range(4)]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    with inspector.record(passes=True, fresh=True) as rec:
        torch.compile(update)(torch.ones(4, 4), torch.ones(4, 4))
        torch.compile(many_views)(torch.ones(4, 4))
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(4))
    rec.to_html(path := tmp_path_factory.mktemp("steps") / "out.html")
    return path.as_uri(), [each.id for each in rec.compilations]


@pytest.fixture
def tab(page, file):
    page.set_viewport_size({"width": 800, "height": 1200})
    page.goto(file[0])
    page.get_by_label("Compilation").select_option(file[1][0])
    page.get_by_role("tab", name="Rewrites").click()
    return page.get_by_role("tabpanel")


def marked(tab, side, mark):
    return tab.locator(f"[data-side={side}] .ci-{mark} .ci-title")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_write_is_followed_by_slider_list_and_keys(page, tab, scheme):
    page.emulate_media(color_scheme=scheme)
    expect(marked(tab, "before", "removed")).to_have_text(["− add_"])
    expect(marked(tab, "after", "added")).to_have_text(["+ add", "+ copy_"])
    expect(tab.locator(".ci-row.ci-lit")).to_contain_text("x.add_(1)")
    tab.get_by_role("slider").press("ArrowRight")
    expect(marked(tab, "after", "added")).to_have_text(["+ mm"])
    expect(tab.locator(".ci-row.ci-lit")).to_contain_text("x @ w")
    tab.get_by_role("option", name=re.compile(r"\d\. addmm")).click()
    expect(marked(tab, "before", "removed")).to_have_text(["− mm", "− add"])
    expect(tab.locator(".ci-step-code ins")).to_contain_text("aten.addmm.default(")
    tab.locator(".ci-step-notes summary").click()
    expect(tab.locator(".ci-step-notes")).to_contain_text("remove_noop_ops")
    page.keyboard.press("ArrowLeft")
    expect(marked(tab, "after", "added")).not_to_have_text(["+ addmm"])
    tab.get_by_role("slider").press("End")
    expect(tab.locator(".ci-says")).to_contain_text("extern_kernels.addmm")
    tab.get_by_role("button", name="Previous step").click()
    expect(tab.locator(".ci-says")).to_contain_text("It writes x in place")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_node_leads_to_the_steps_that_made_it(page, tab):
    tab.get_by_role("option", name=re.compile(r"\d\. addmm")).click()
    tab.locator("[data-side=before] [data-node=mm]").press("Enter")
    tab.locator(".ci-caption").get_by_role("button", name="matmul → mm").click()
    expect(tab.locator(".ci-position")).to_contain_text("Step 2 of")
    page.get_by_role("tab", name="Graph").click()
    page.locator(".ci-pane[data-shows=aten] [data-node=copy_]").click()
    page.locator(".ci-focus").get_by_role("button", name="add_ → add, copy_").click()
    expect(page.get_by_role("tab", name="Rewrites")).to_have_attribute("aria-selected", "true")
    expect(tab.locator(".ci-position")).to_contain_text("Step 1 of")


def test_a_pass_that_changes_many_places_is_shown_in_parts(page, tab, file):
    page.get_by_label("Compilation").select_option(file[1][1])
    tab.get_by_role("option", name="view_to_reshape").click()
    expect(marked(tab, "after", "changed")).to_have_text(["~ reshape"] * 3)
    tab.get_by_role("button", name="Next part of this step").press("Enter")
    expect(marked(tab, "before", "changed")).to_have_text(["~ view"])
    expect(tab.get_by_role("button", name="Next part of this step")).to_be_focused()


def test_tabs_stand_in_groups_and_empty_ones_step_back(page, tab, file):
    groups = page.locator(".ci-tab-group-name:visible")
    expect(groups).to_have_text(["Compiler", "Recompiles", "Speed"])
    rewrites = page.get_by_role("tab", name="Rewrites")
    expect(rewrites).not_to_have_class(re.compile("vacant"))
    expect(page.get_by_role("tab", name="Breaks")).to_have_class(re.compile("vacant"))
    page.get_by_label("Compilation").select_option(file[1][2])
    expect(rewrites).to_have_class(re.compile("vacant"))
    expect(tab).to_contain_text("no two graphs with steps between them")
    page.get_by_role("tab", name="Time").press("ArrowLeft")
    expect(page.locator(".ci-tab-group", has_text="Recompiles").locator(":focus")).to_have_count(1)
