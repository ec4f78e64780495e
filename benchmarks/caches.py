"""What the cache tables cost: reading the lists when a recording ends, and drawing the tab."""

import time
from collections.abc import Callable

import torch
import transformers

import inspector
from inspector.observe import held_caches
from inspector.views.markup import to_json
from inspector.views.panels.cache import cache


def timed(what: str, work: Callable[[], object]) -> None:
    began = time.process_time()
    work()
    print(f"{what:64} {(time.process_time() - began) * 1e3:8.1f} ms")


def main() -> None:
    config = transformers.GPT2Config(n_layer=12, n_embd=32, n_head=2, use_cache=False)
    model = torch.compile(transformers.GPT2Model(config).eval(), backend="eager")
    with inspector.record() as rec:
        for shape in [(2, 16), (2, 24), (1, 24), (2, 16)]:
            model(torch.ones(shape, dtype=torch.long))
    journal = rec._journal
    timed("GPT-2, 12 layers, 3 entries: reading the lists", lambda: held_caches.read(journal))
    timed("  parsing its graphs and guards, which other tabs share", lambda: rec.mutations)
    timed("  the tab, first", lambda: cache(journal))
    timed("  the tab, again", lambda: cache(journal))
    print(f"  the tab's answer has {len(to_json(cache(journal))) / 1e3:.0f} kB")
    with inspector.record() as later:
        model(torch.ones(2, 16, dtype=torch.long))
        for when in ("first", "again"):
            what = f"  reading the lists, with 2 entries that never ran, {when}"
            timed(what, lambda: held_caches.read(later._journal))

    double = torch.compile(lambda x: x * 2, backend="eager")
    with inspector.record() as rec:
        x = torch.ones(2)
        for _ in range(1_000_000):
            double(x)
    timed("The tables after a million calls", lambda: rec.caches)


if __name__ == "__main__":
    main()
