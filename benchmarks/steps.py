"""What keeping inductor's passes costs, on a 12-layer GPT-2 in training.

usage: python -m benchmarks.steps
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

import inspector
from inspector.views.requests import RequestHandler


def recorded(passes: bool) -> inspector.Recording:
    config = transformers.GPT2Config(
        n_layer=12,
        n_embd=32,
        n_head=2,
        vocab_size=128,
        use_cache=False,
        bos_token_id=1,
        eos_token_id=1,
    )
    model = torch.compile(transformers.GPT2Model(config))
    with inspector.record(fresh=True, passes=passes) as rec:
        model(torch.ones(2, 16, dtype=torch.long)).last_hidden_state.sum().backward()
    return rec


def seconds_to_draw(rec: inspector.Recording) -> list[float]:
    """For each step: its answer and the layout of both sides. The first also replays them all."""
    handler, name = RequestHandler(rec._journal), rec.compilations[0].id
    handler.answer(["compilation", name])
    began, seconds = time.perf_counter(), []
    count = sum(len(route["steps"]) for route in handler.answer(["steps", name]))
    for number in range(count):
        for side in handler.answer(["step", name, number, 0])["sides"]:
            handler.answer(["layout", side["layout"], name, number, 0])
        seconds.append(time.perf_counter() - began)
        began = time.perf_counter()
    return seconds


def main() -> None:
    recorded(passes=False)  # The first compile also starts torch up, and builds the C++.
    plain, kept = recorded(passes=False), recorded(passes=True)
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "plain.inspector"), Path(folder, "kept.inspector")
        plain.save(files[0])
        kept.save(files[1])
        sizes = [file.stat().st_size for file in files]
    compiles = [sum(each.seconds for each in rec.compilations) for rec in (plain, kept)]
    first, *others = seconds_to_draw(kept)
    print(f"saved size: {sizes[1] / sizes[0]:.2f}x ({sizes[1]:,} bytes)")
    print(f"compile time: {compiles[1] / compiles[0]:.2f}x")
    print(f"{len(others) + 1:,} steps: the first draws in {first:.2f} s")
    middle, most = 1e3 * statistics.median(others), 1e3 * max(others)
    print(f"the others: median {middle:.1f} ms, most {most:.0f} ms")


if __name__ == "__main__":
    main()
