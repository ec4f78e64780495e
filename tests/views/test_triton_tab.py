"""The Triton tab on saved recordings, in the HTML file and in JupyterLab."""

import re
import subprocess
import sys

import pytest
import triton_samples
from playwright.sync_api import expect
from view_browser import jupyterlab

pytestmark = [pytest.mark.browser, pytest.mark.portable, pytest.mark.slow]


@pytest.fixture
def show(page, tmp_path):
    def open_tab(name):
        triton_samples.load(name, tmp_path).to_html(tmp_path / f"{name}.html")
        page.goto((tmp_path / f"{name}.html").as_uri())
        page.get_by_role("tab", name="Triton").click()
        return page.locator(".ci-triton")

    return open_tab


def row(tab, level, text, kind=".ci-row"):
    return tab.locator(f"[data-level={level}] {kind}", has_text=text).first


def lit(tab, level, text):
    return row(tab, level, text, ".ci-lit")


def follow_exp(tab):
    row(tab, "triton", ".exp(").click()
    expect(lit(tab, "ttir", "exp")).to_be_in_viewport()
    expect(lit(tab, "ttgir", "exp")).to_be_in_viewport()
    expect(lit(tab, "ptx", "ex2.approx")).to_be_visible()
    expect(tab.locator(".ci-focus")).to_contain_text("weights = wave.exp()")
    expect(tab.locator(".ci-focus")).not_to_contain_text("picked.sin()")


def test_a_line_of_any_level_lights_the_others(page, show):
    page.set_viewport_size({"width": 800, "height": 1300})
    tab = show("training")
    expect(tab).to_contain_text("This kernel of score runs in blocks of 64 threads on sm_90")
    expect(tab.locator(".ci-figures")).to_contain_text(re.compile(r"XBLOCK=8.*registers\d+"))
    follow_exp(tab)
    row(tab, "ttgir", "tt.store").click()
    expect(tab.locator("[data-level=triton] .ci-lit")).to_have_text([re.compile(r"tl\.store")])
    expect(lit(tab, "ptx", "st.global")).to_be_visible()
    lit(tab, "ptx", "st.global").click()
    expect(lit(tab, "ttir", "tt.store")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 800


def test_the_keys(page, show):
    tab = show("training")
    row(tab, "triton", ".sin(").click()
    page.keyboard.press("ArrowDown")
    expect(lit(tab, "ptx", "ex2.approx")).to_be_visible()
    page.keyboard.press("Escape")
    expect(tab.locator(".ci-lit")).to_have_count(0)
    tab.get_by_label("Kernel").focus()
    page.keyboard.press("End")
    expect(tab).to_contain_text("This kernel of the backward of score")
    expect(row(tab, "triton", ".cos(")).to_be_attached()


def test_it_follows_the_selection_and_leads_back_to_the_users_line(page, show):
    tab = show("training")
    row(tab, "triton", ".sin(").click()
    tab.locator(".ci-focus .ci-link").click()
    source = page.locator("[data-shows=source]")
    expect(source.locator(".ci-lit")).to_contain_text("picked.sin()")
    source.locator(".ci-mapped", has_text="wave.exp()").click()
    page.get_by_role("tab", name="Triton").click()
    expect(lit(tab, "triton", ".exp(")).to_be_visible()
    expect(lit(tab, "ptx", "ex2.approx")).to_be_visible()


def test_a_selected_kernel_opens_it(page, show):
    tab = show("twice")
    tab.get_by_label("Kernel").select_option(index=1)
    expect(tab.locator(".ci-focus")).to_contain_text("second = ")
    tab.get_by_label("Kernel").select_option(index=0)
    page.get_by_role("tab", name="Graph").click()
    page.locator("[data-shows=kernels] .ci-row", has_text="relu_0.run(").nth(1).click()
    page.get_by_role("button", name="open TTIR, TTGIR and PTX").click()
    expect(tab.get_by_label("Kernel")).to_have_value("1")
    expect(tab.locator(".ci-focus")).to_contain_text("second = ")


def test_what_was_not_observed_is_said(show):
    expect(show("by_default")).to_contain_text("record with passes=True")
    expect(show("files_gone")).to_contain_text("had no such file: TTIR, TTGIR, PTX")
    tab = show("branch")
    tab.get_by_label("Kernel").select_option(index=0)
    expect(tab).to_contain_text("Torch had not chosen")
    expect(tab.locator("tbody tr")).to_have_count(2)
    expect(tab.locator(".ci-levels")).to_be_hidden()


def test_it_is_hidden_without_a_triton_kernel_and_draws_with_no_torch(page, tmp_path, data):
    program = """import sys, inspector
for number, path in enumerate(sys.argv[1:]):
    inspector.load(path).to_html(f"{number}.html")
assert not {"torch", "triton"} & sys.modules.keys()"""
    saved = data / "version-1.inspector", triton_samples.write("template", tmp_path)
    subprocess.run([sys.executable, "-c", program, *saved], cwd=tmp_path, check=True)
    page.goto((tmp_path / "0.html").as_uri())
    expect(page.get_by_role("tab", name="Graph")).to_be_visible()
    expect(page.get_by_role("tab", name="Triton")).to_have_count(0)
    page.goto((tmp_path / "1.html").as_uri())
    page.get_by_role("tab", name="Triton").click()
    expect(page.locator(".ci-figures")).to_contain_text("BLOCK_M=")


def test_in_jupyterlab(page, tmp_path):
    saved = triton_samples.write("training", tmp_path)
    with jupyterlab(tmp_path, page) as lab:
        cell = lab.run(
            f"import inspector\nview = inspector.load({saved.name!r}).view('stages')\nview"
        )
        cell.get_by_role("tab", name="Triton").click()
        tab = cell.locator(".ci-triton")
        follow_exp(tab)
        page.keyboard.press("ArrowUp")
        expect(tab.locator(".ci-focus")).to_contain_text("picked.sin()")
        lab.run("view.selection = {'compilation': '0/0', 'stage': 'backward', 'node': 'cos'}")
        expect(lit(tab, "triton", ".cos(")).to_be_visible()
