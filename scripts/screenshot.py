"""Records a small model for real, and photographs its dashboard.

python scripts/screenshot.py              writes docs/dashboard.png and docs/example.png
python scripts/screenshot.py --all DIR    every tab, light and dark, at 800 and 1,400 px
"""

import argparse
import itertools
import re
import shutil
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from IPython.core.interactiveshell import InteractiveShell
from playwright.sync_api import Page, expect, sync_playwright
from torch import nn

import inspector

ROOT = Path(__file__).parents[1]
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


def recording() -> inspector.Recording:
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


def readme_example() -> inspector.Recording:
    (cell,) = re.findall(r"```ipython\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    shell = InteractiveShell.instance()
    for each in ("import torch, inspector\n%load_ext inspector", cell):
        shell.run_cell(each, store_history=True).raise_error()
    return inspector.last()


def follow_tanh(page: Page) -> None:
    page.get_by_role("group", name="Calls of Block.forward").locator(".ci-recompile").click()
    expect(page.locator(".ci-called")).to_contain_text("Block.forward recompiled")
    page.locator("[data-shows=aten] [data-node=tanh]").click()
    expect(page.locator("[data-shows=kernels] .ci-lit").first).to_be_visible()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", type=Path, metavar="DIR", help="photograph every tab into DIR")
    folder = parser.parse_args().all
    # Before Playwright starts, since IPython cannot run a cell inside another event loop.
    small_model, example = recording(), None if folder else readme_example()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        file = Path(scratch, "dashboard.html")
        small_model.to_html(file)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        looks = itertools.product(("light", "dark"), (800, 1400)) if folder else [("light", 1200)]
        for theme, width in looks:
            page = browser.new_page(
                viewport={"width": width, "height": 880},
                color_scheme=theme,
                device_scale_factor=1 if folder else 1.5,
            )
            page.goto(file.as_uri())
            follow_tanh(page)
            if example is not None:
                page.locator("body").screenshot(path=ROOT / "docs/dashboard.png")
                example.to_html(file)
                page.reload()
                expect(page.get_by_role("tabpanel")).not_to_be_empty()
                page.locator("body").screenshot(path=ROOT / "docs/example.png")
                continue
            for tab in page.get_by_role("tab").all():
                tab.click()
                if function := BEST_SHOWN_BY.get(tab.get_attribute("data-name")):
                    page.get_by_role("group", name=f"Calls of {function}").locator(
                        "button"
                    ).first.click()
                expect(page.get_by_role("tabpanel")).not_to_be_empty()
                name = f"{tab.get_attribute('data-name')}-{theme}-{width}.png"
                page.locator("body").screenshot(path=folder / name)
        browser.close()


if __name__ == "__main__":
    main()
