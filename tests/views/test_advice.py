"""A finding's advice: its code, the button that copies it, and its entry in the manual."""

import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

import inspector
from inspector.analysis.remedies import conflicts, sizes
from inspector.model import Caller, Finding, Journal
from inspector.views import manual, markup
from inspector.views.findings import findings_list

pytestmark = pytest.mark.portable


def as_html(elements):
    return "".join(map(markup.html, elements))


@pytest.mark.browser
@pytest.mark.slow
def test_the_keyboard_copies_code_that_removes_the_recompile(page, tmp_path):
    def add(left, right):
        return left + right

    compiled = torch.compile(add, backend="eager")
    with inspector.record(fresh=True) as rec:
        for size in (4, 6):
            compiled(torch.ones(size), torch.ones(size))
    rec.to_html(tmp_path / "out.html")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto((tmp_path / "out.html").as_uri())
    finding = page.locator(".ci-finding")
    finding.locator(".ci-problem").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(finding.locator(":focus")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == finding.locator("pre code").inner_text() == rec.findings[0].code

    page.keyboard.press("Tab")
    expect(finding.locator("[data-copy]")).to_have_text("Copy")
    expect(finding.locator(".ci-manual-entry")).to_be_hidden()
    page.keyboard.press("Enter")
    expect(finding.get_by_text("docs/causes.md#varying_size")).to_be_visible()

    with inspector.record(fresh=True) as again:
        for size in (4, 6):
            inputs = {"left": torch.ones(size), "right": torch.ones(size)}
            exec(copied, {"torch": torch}, inputs)
            compiled(**inputs)
    assert [call.outcome for call in again.calls] == ["compile", "hit"]


def test_two_marks_on_one_size_offer_the_same_code():
    kinds = sizes.MarkDynamic, sizes.MarkUnbacked
    marks = [kind(None, (("x", (0,)),), Caller()) for kind in kinds]
    recipes = conflicts.resolved([("step", mark, str(mark)) for mark in marks])
    assert {recipe.code for recipe in recipes} == {"torch._dynamo.mark_dynamic(x, 0)"}


def test_every_entry_of_the_manual_is_shown_without_its_markdown():
    page = (Path(__file__).parents[2] / manual.PAGE).read_text(encoding="utf-8")
    kinds = re.findall(r"^### `(\w+)`$", page, re.MULTILINE)
    assert "graph_break" in kinds
    for kind in kinds:
        shown = as_html(manual.entry(kind))
        assert shown and not re.search(r"\]\(|\*\*|`|\|-|<!--|&lt;!--", shown), kind


def test_a_static_copy_keeps_code_as_text_and_has_no_dead_controls():
    finding = Finding("from_a_later_release", "What happened.", "Do this.", code="x['<b>']")
    shown = as_html(findings_list([finding], Journal()))
    assert "&lt;b&gt;" in shown and "Do this." in shown
    assert "Copy" not in shown and "Explain" not in shown
