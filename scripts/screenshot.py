"""Runs the examples of the README and the manual, and photographs their dashboards.

python scripts/screenshot.py                 writes every picture in docs/
python scripts/screenshot.py example cache   writes only docs/example.png and docs/cache.png
python scripts/screenshot.py --all DIR       every tab, light and dark, at 800 and 1,400 px
"""

import argparse
import contextlib
import itertools
import os
import re
import runpy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from IPython.core.interactiveshell import InteractiveShell
from pictures import ROOT, open_browser, photograph
from playwright.sync_api import Browser, Page, expect
from torch import nn

import inspector

BEST_SHOWN_BY = {"schemas": "Warmup.forward", "dispatch": "clip"}


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(64, 192)

    def forward(self, tokens):
        q, k, v = self.qkv(tokens).chunk(3, -1)
        return (q @ k.mT / 8).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn = Attention()
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, tokens):
        h = self.attn(tokens)
        h = torch.tanh(h * self.gain)
        return F.relu(h + tokens)


class Warmup(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.seen = 0

    def forward(self, rate):
        self.seen += 1
        return rate.mul_(self.seen / 40)


def clip(update):
    if update.norm() > 1:
        return update / 2
    return update


def small_model() -> inspector.Recording:
    block = torch.compile(Block())
    warmup = torch.compile(Warmup())
    clipped = torch.compile(clip)
    with inspector.record() as rec, torch.no_grad():
        for step in range(1200):
            block(torch.randn(8, 128 if step < 411 else 96, 64))
            if step < 41:
                warmup(torch.ones(1))
        with torch.device("cpu"):
            clipped(torch.ones(4))
    return rec


def first_block(page: str, language: str) -> str:
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)[0]


def readme_example() -> inspector.Recording:
    shell = InteractiveShell.instance()
    for cell in ("import torch\n%load_ext inspector", first_block("README.md", "ipython")):
        shell.run_cell(cell, store_history=True).raise_error()
    return inspector.last()


def page_example(page: str) -> inspector.Recording:
    """Runs the first Python example of a page, which must name its recording `rec`."""
    script = Path(page, "example.py").absolute()
    script.parent.mkdir()
    script.write_text(first_block(f"docs/{page}.md", "python"))
    return runpy.run_path(str(script))["rec"]


@dataclass
class Picture:
    record: Callable[[], inspector.Recording]
    #: Playwright selectors of what to click, in order.
    clicks: tuple[str, ...]
    shows: str = ".ci-tabs"
    width: int = 900
    scale: float = 1.5


FOLLOW_TANH = (".ci-segment.ci-recompile", "[data-shows=aten] [data-node=tanh]")
PICTURES = {
    "example": Picture(readme_example, FOLLOW_TANH, ".ci-dashboard", 1100),
    "dashboard": Picture(small_model, FOLLOW_TANH, ".ci-dashboard", 1200, scale=1),
    "profile": Picture(partial(page_example, "profile"), ("[data-name=profile]",)),
    "cache": Picture(partial(page_example, "cache"), ("[data-name=cache]",)),
    "fusion": Picture(partial(page_example, "fusion"), ("[data-name=fusion]",)),
    "steps": Picture(
        partial(page_example, "steps"),
        ("[data-name=rewrites]", ".ci-step-list option:has-text('addmm')"),
    ),
}


def open_dashboard(browser: Browser, name: str, width: int, **options: object) -> Page:
    page = browser.new_page(viewport={"width": width, "height": 880}, **options)
    page.goto(Path(f"{name}.html").absolute().as_uri())
    for selector in PICTURES[name].clicks:
        page.locator(selector).first.click()
        expect(page.locator(".ci-busy")).to_have_count(0)
    return page


def photograph_every_tab(browser: Browser, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for theme, width in itertools.product(("light", "dark"), (800, 1400)):
        page = open_dashboard(browser, "dashboard", width, color_scheme=theme)
        for tab in page.get_by_role("tab").all():
            tab.click()
            name = tab.get_attribute("data-name")
            if function := BEST_SHOWN_BY.get(name):
                lane = page.get_by_role("group", name=f"Calls of {function}")
                lane.locator("button").first.click()
            (folder / f"{name}-{theme}-{width}.png").write_bytes(photograph(page.locator("body")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PICTURES))
    parser.add_argument("--all", type=Path, metavar="DIR", help="photograph every tab into DIR")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PICTURES):
        parser.error(f"there is no picture named {', '.join(sorted(unknown))}")
    folder = options.all and options.all.absolute()
    names = ["dashboard"] if folder else options.names or list(PICTURES)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        # What earlier runs left in inductor's disk cache would add findings.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(scratch, "inductor"))
        # Before Playwright starts, since IPython cannot run a cell inside another event loop.
        for name in names:
            torch.compiler.reset()
            PICTURES[name].record().to_html(f"{name}.html")
        with open_browser() as browser:
            if folder:
                photograph_every_tab(browser, folder)
                return
            for name in names:
                picture = PICTURES[name]
                page = open_dashboard(
                    browser, name, picture.width, device_scale_factor=picture.scale
                )
                data = photograph(page.locator(picture.shows))
                (ROOT / "docs" / f"{name}.png").write_bytes(data)
                print(f"docs/{name}.png: {len(data) // 1000} kB")


if __name__ == "__main__":
    main()
