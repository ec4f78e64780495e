"""The Cache tab in the HTML file. Its answers to typed shapes are held against the compiler."""

import dataclasses
import random
import re
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect
from view_samples import HOSTILE

import inspector
from inspector.model import Compilation, Guard, Journal

pytestmark = [
    pytest.mark.browser,
    pytest.mark.portable,
    pytest.mark.filterwarnings("ignore:.* is specialized again"),
    pytest.mark.slow,
]

# Typing through Playwright would take a round trip for each key.
ASK = """(card, questions) => questions.map((texts) => {
    for (const input of card.querySelectorAll("input")) {
        input.value = texts[input.dataset.name] ?? "";
        input.dispatchEvent(new Event("input", {bubbles: true}));
    }
    const {outcome, entries} = card.querySelector(".ci-answer").dataset;
    return outcome === "hit" ? entries : outcome;
})"""


@pytest.fixture
def show(page, tmp_path):
    def open_tab(rec):
        rec.to_html(tmp_path / "out.html")
        page.context.set_offline(True)
        page.goto((tmp_path / "out.html").as_uri())
        page.get_by_role("tab", name="Cache").click()
        return page.locator(".ci-cache").first

    return open_tab


def ask(card, **texts):
    for name, text in texts.items():
        card.get_by_label(re.compile(f" of {name}$")).fill(text)
    return card.get_by_role("status")


def branches(x):
    if x.shape[0] % 4 == 0:
        x = x * 2
    return x + 1 if x.shape[0] > 16 else x - 1


def pairs(x, y):
    return x.sum() + (y.sum() if x.shape[0] >= 2 * y.shape[0] else y.mean())


def joined(x, y):
    return torch.cat([x, y])[1::2].reshape(-1) * 2


def sliced(x, n):
    return x[:n].sum() if n % 3 else x * (n - 7) // 2 if (n - 7) // 2 > -3 else x


def square(x):
    return x.t().contiguous().view(-1)[: max(x.shape[1], 5)]


def marked(x):
    return x.sin()


PROGRAMS = {
    branches: (None, [[(32, 3)], [(40, 3)], [(5, 3)], [(1, 3)], [(8, 4)], [(32, 3)], [(1, 3)]]),
    pairs: (True, [[(6,), (6,)], [(9,), (4,)], [(1,), (3,)], [(0,), (1,)], [(3,), (5,)]]),
    joined: (True, [[(4, 4), (4, 4)], [(3, 5), (6, 5)], [(1, 2), (1, 2)], [(2, 1), (5, 1)]]),
    sliced: (None, [[(8,), 4], [(8,), 5], [(12,), 6], [(3,), 0], [(4,), 8], [(8,), 4]]),
    square: (True, [[(4, 4)], [(3, 8)], [(1, 6)], [(6, 1)], [(0, 3)]]),
    marked: (None, [[(8, 3)], [(1, 3)], [(8, 3, 1)]]),
}
SIZES = [0, 1, 1, 2, 3, 3, 3, 4, 4, 5, 6, 8, 9, 12, 16, 17, 20, 32, 33, 40]


def arguments(shapes):
    return [each if isinstance(each, int) else torch.ones(each) for each in shapes]


@contextmanager
def unchanging_cache():
    """A hit does not move its entry, and a miss raises where it would recompile."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            yield
    finally:
        torch._C._dynamo.eval_frame._set_lru_cache(True)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_the_entry_that_is_named_is_the_one_that_runs(function, show):
    ran = []

    def backend(module, inputs):
        name = str(torch._guards.CompileContext.current_compile_id())
        # AOTAutograd adds conditions of its own, and takes longer.
        graph = torch._dynamo.lookup_backend("aot_eager" if function is joined else "eager")
        graph = graph(module, inputs)
        return lambda *args: (ran.append(name), graph(*args))[1]

    dynamic, calls = PROGRAMS[function]
    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    first = arguments(calls[0])
    if function is marked:
        torch._dynamo.mark_dynamic(first[0], 0, min=4, max=16)
    # One entry is from before the recording, and some of those never run in it.
    compiled(*first)
    with inspector.record() as rec:
        for shapes in calls[1:]:
            compiled(*arguments(shapes))
    rng = random.Random(32)

    def varied(shape):
        if isinstance(shape, int):
            return rng.randrange(-3, 14)
        return tuple(rng.choice(SIZES) if rng.random() < 0.6 else size for size in shape)

    sweep = [*calls, *([varied(each) for each in rng.choice(calls)] for _ in range(100))]
    sweep.append([each if isinstance(each, int) else (*each, 2) for each in calls[0]])
    real = []
    with unchanging_cache():
        for shapes in sweep:
            ran.clear()
            try:
                compiled(*arguments(shapes))
            except RuntimeError as error:
                assert "recompile" in str(error)
            real.append(ran[0] if ran else "miss")
    names = function.__code__.co_varnames
    questions = [dict(zip(names, map(str, shapes), strict=False)) for shapes in sweep]
    told = show(rec).evaluate(ASK, questions)
    assert [each for each in zip(sweep, told, real, strict=True) if each[1] != each[2]] == []
    assert "miss" in real and len(set(real)) > 3


def masked(x, mask):
    return branches(x) * mask


@pytest.fixture(scope="module")
def ranged():
    torch._dynamo.reset()
    compiled = torch.compile(masked, backend="eager")
    with inspector.record() as rec:
        for size in (32, 32, 40, 48, 5, 1):
            compiled(torch.ones(size, 3), torch.ones(size, 3))
    return rec


def test_the_table_and_the_map_show_entries_and_gaps(ranged, show, page):
    card = show(ranged)
    expect(card).to_contain_text("masked has 4 entries, which differ in x.shape and mask.shape")
    expect(card).to_contain_text("4 of 8 used, room for 4 more")
    expect(card.locator("[data-row] > th")).to_have_text(["0/3", "0/2", "0/1", "0/0"])
    expect(card.locator("[data-row='0/1']")).to_contain_text("(≥ 17, 3)")
    head = card.locator(".ci-size-map thead th")
    expect(head).to_have_text(["", "0", "1", "2–16", "17–31", "32", "33 and up"])
    gaps = card.locator(".ci-gap")
    expect(gaps).to_have_text(["gap", "4, 8, 12, …", "17, 18, 19, …", "33, 34, 35, …"])
    gaps.nth(1).press("Enter")
    expect(card.get_by_label("Shape of x")).to_have_value("4, 3")
    expect(card.get_by_role("status")).to_contain_text("No entry serves it, so the call recompiles")
    page.set_viewport_size({"width": 800, "height": 900})
    assert card.evaluate("card => card.parentElement.scrollWidth <= card.parentElement.clientWidth")


def test_two_sizes_are_drawn_against_each_other_and_the_map_agrees_with_the_answers(show):
    compiled = torch.compile(marked, backend="eager")
    with inspector.record() as rec:
        for shape in [(2, 16), (2, 24), (1, 24), (3, 1)]:
            compiled(torch.ones(shape))
    card = show(rec)
    expect(card).to_contain_text("Down: x.shape[0]. Across: x.shape[1].")
    expect(card.get_by_role("button", name="0/1, 0/0 cover 2 by 16")).to_be_visible()
    card.get_by_role("button", name="No entry covers 3 and up by 17 and up").click()
    expect(card.get_by_label("Shape of x")).to_have_value("3, 17")
    cells = card.evaluate(
        """card => [...card.querySelectorAll(".ci-stretch")].map((cell) => {
            cell.click();
            const {entries} = card.querySelector(".ci-answer").dataset;
            return [cell.textContent.split(",")[0], entries];
        })"""
    )
    assert len(cells) == 20 and all(drawn == (told or "gap") for drawn, told in cells)


def test_a_row_selects_its_compilation_and_what_was_typed_stays(ranged, show, page):
    card = show(ranged)
    answer = ask(card, x="44x3")
    expect(answer).to_contain_text("Entry 0/1 serves it if mask has shape (44, 3).")
    card.locator("[data-row='0/1'] td").first.click()
    expect(card.get_by_role("button", name="0/1", exact=True)).to_have_attribute(
        "aria-pressed", "true"
    )
    expect(page.locator(".ci-called")).to_contain_text("40")
    expect(answer).to_contain_text("Entry 0/1 serves it if")
    expect(ask(card, mask="torch.Size([44, 3])")).to_contain_text("Entry 0/1 serves it.")
    expect(ask(card, mask="[40 3]")).to_contain_text("0/1 needs mask.shape[0] == x.shape[0]")
    card.get_by_role("button", name="0/2", exact=True).press("Enter")
    page.get_by_role("tab", name="Graph").click()
    expect(page.get_by_label("Compilation")).to_have_value("0/2")


def test_bad_input_is_explained(ranged, show):
    card = show(ranged)
    for text, told in {
        "4, b": "“b” is not a whole number",
        "2.5": "“2.5” is not a whole number",
        "-1, 3": "cannot be negative",
        "4,,3": "missing beside a comma",
        "9" * 30: "too large",
        "1," * 70: "at most 64 dimensions",
        "<b>4</b>": "“<b>4</b>” is not a whole number",
    }.items():
        expect(ask(card, x=text)).to_contain_text(told)
        expect(card.get_by_label("Shape of x")).to_have_attribute("aria-invalid", "true")
    expect(ask(card, x="()")).to_contain_text("needs x to have 2 dimensions")
    expect(ask(card, x="")).to_be_empty()


def test_other_guards_and_layouts_are_named_and_not_guessed(show):
    compiled = torch.compile(marked, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=3), inspector.record() as rec:
        compiled(torch.ones(2, 3)), compiled(torch.ones(2, 3).double())
        compiled(torch.ones(5, 4).t())
    card = show(rec)
    answer = ask(card, x="2, 3")
    expect(answer).to_contain_text("It depends on more than was typed: 0/1 or 0/0 serves it")
    expect(answer).to_contain_text("0/1 serves it if x.dtype is float64")
    expect(ask(card, x="4, 5")).to_contain_text("No entry serves contiguous tensors of this shape")
    expect(answer).to_contain_text("runs eagerly")


def test_jit_is_asked_in_the_same_way(show):
    jitted = inspector.jit(marked, backend="eager")
    with inspector.record() as rec:
        for size in range(2, 30, 2):
            jitted(torch.ones(size, 3))
    card, sizes = show(rec), range(32)
    told = card.evaluate(ASK, [{"x": f"{size}, 3"} for size in sizes])
    real = [bool(inspector.would_recompile(jitted, torch.ones(size, 3))) for size in sizes]
    assert [each == "miss" for each in told] == real and told[4] == rec.compilations[1].id
    expect(card.locator(".ci-strip .ci-covered")).to_have_count(14)


def test_what_was_not_seen_or_understood_is_said(ranged, show):
    tensor = next(each for each in ranged.compilations[1].guards if "check_tensor" in each.raw)
    strange = Guard("x", HOSTILE, "alert(L['x'].size()[0])")
    compilation = Compilation("0/0", HOSTILE, seconds=1.0)
    compilation._add_step(lambda detail: detail.guards.extend([tensor, strange]))
    card = show(inspector.Recording(Journal(compilations=[compilation], origin="log")))
    expect(ask(card, x="8, 3")).to_contain_text("The result is uncertain")
    expect(card.get_by_role("status")).to_contain_text("is not understood")
    expect(card).to_contain_text("Hits were not observed")
    log = dataclasses.replace(ranged._journal, held=[], origin="log")
    card = show(inspector.Recording(log))
    expect(ask(card, x="32, 3", mask="32, 3")).to_contain_text("The one that ran last serves it")
    log.compilations = log.compilations[1:]
    card = show(inspector.Recording(log))
    expect(ask(card, x="4, 3")).to_contain_text("One that was not seen may")
