"""The Fusion tab and the statements of a fused kernel, in the HTML file and in JupyterLab."""

import re
from dataclasses import replace

import fusion_programs as programs
import pytest
import torch
from playwright.sync_api import expect
from view_browser import jupyterlab

import inspector
from inspector.views.markup import html
from inspector.views.requests import RequestHandler


def layer(x, w):
    hidden = x.sin()
    hidden = hidden.tanh()
    scores = hidden[:8] @ w
    return scores - scores.sum(), (hidden.exp() @ w).cos()


@pytest.fixture(scope="module")
def rec():
    return programs.record(layer)


def tab_text(recording):
    content = RequestHandler(recording._journal).answer(["panel", "0/0", "fusion"])
    return re.sub(r"<[^>]*>", "", " ".join(map(html, content)))


def test_the_tab_counts_a_buffer_that_two_kernels_read_as_written_once(rec):
    buffers = [buffer for each in programs.boundaries(rec) for buffer in each.buffers]
    assert len({each.name for each in buffers}) < len(buffers)
    assert "25.6 kB is written and 19.5 kB read back" in tab_text(rec)


def test_the_tab_says_what_to_do_if_there_are_no_decisions():
    def run(**options):
        torch._dynamo.reset()
        with inspector.record(**options) as recording:
            torch.compile(lambda x: x.sin() + 1)(torch.ones(4))
        return tab_text(recording)

    with programs.empty_graph_cache():
        assert "--passes" in run()
        assert re.search("disk cache.*--fresh", run(passes=True))
        assert "runs as 1 kernel" in run(passes=True, fresh=True)
    with inspector.record(passes=True) as eager:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(4))
    assert (
        "No inductor kernels"
        in RequestHandler(eager._journal).answer(["panel", eager.compilations[0].id, "fusion"])[0][
            2
        ]
    )


def walk(root):
    """What a reader does, wherever the dashboard is."""
    source, code = (root.locator(f".ci-pane[data-shows={s}]") for s in ("source", "kernels"))
    source.locator(".ci-row", has_text="hidden.tanh()").click()
    expect(code.locator(".ci-lit", has_text="tanh(").first).to_be_visible()
    sine = code.locator(".ci-row", has_text=re.compile(r"\bsin\(")).first
    expect(sine).not_to_have_class(re.compile("ci-lit"))
    sine.click()
    expect(source.locator(".ci-lit")).to_have_text(re.compile(r"x\.sin\(\)"))
    expect(root.locator(".ci-focus .ci-heading")).to_contain_text("aten.sin.default in inductor")
    expect(root.locator(".ci-pane[data-shows=aten] [data-node=sin]")).to_have_class(
        re.compile("ci-lit")
    )
    code.locator(".ci-text").press("ArrowDown")
    expect(source.locator(".ci-lit")).to_have_text(re.compile(r"hidden\.tanh\(\)"))

    root.get_by_role("tab", name="Fusion").click()
    panel = root.get_by_role("tabpanel")
    expect(panel.locator("p").first).to_contain_text("layer runs as")
    sizes = panel.locator(".ci-crossing b")
    expect(sizes.first).to_have_text("16.4 kB")
    expect(sizes.last).to_have_text(re.compile(r"^\d B"))
    expect(panel).to_contain_text("finished results of a reduction")
    panel.get_by_role("button", name="extern_kernels.mm").first.press("Enter")
    details = root.locator(".ci-focus").first
    expect(details.locator(".ci-heading")).to_contain_text("extern_kernels_mm")
    expect(details.locator(".ci-boundary")).to_have_count(2)
    expect(details).to_contain_text("8.19 kB written, 8.19 kB read back")
    details.get_by_role("button", name="cpp_fused").first.click()
    expect(details.locator(".ci-heading")).to_contain_text("cpp_fused")


@pytest.mark.slow
@pytest.mark.browser
@pytest.mark.portable
def test_the_html_file(page, rec, tmp_path):
    rec.to_html(tmp_path / "out.html")
    page.context.set_offline(True)
    page.goto((tmp_path / "out.html").as_uri())
    walk(page)


@pytest.mark.slow
@pytest.mark.browser
@pytest.mark.portable
def test_torchs_words_stay_text_and_fit_a_narrow_page(page, rec, tmp_path):
    rec.save(tmp_path / "copy.inspector")
    copy, words = inspector.load(tmp_path / "copy.inspector"), "<img src=x>" + "x" * 280
    for node in programs.kernels(copy):
        unfused = (
            replace(each, kind=each.kind.OTHER, reason=words) for each in node.kernel.unfused
        )
        node.kernel = replace(node.kernel, unfused=tuple(unfused))
    copy.to_html(tmp_path / "out.html")
    page.set_viewport_size({"width": 800, "height": 900})
    page.goto((tmp_path / "out.html").as_uri())
    page.get_by_role("tab", name="Fusion").click()
    first = page.locator(".ci-boundary").first
    expect(first).to_contain_text(f"Inductor says: {words}")
    assert first.evaluate("each => each.scrollWidth <= each.clientWidth")


@pytest.mark.slow
@pytest.mark.browser
@pytest.mark.portable
@pytest.mark.notebook
def test_jupyterlab(page, rec, tmp_path):
    rec.save(tmp_path / "saved.inspector")
    with jupyterlab(tmp_path, page) as lab:
        walk(lab.run("import inspector\ninspector.load('saved.inspector')"))
