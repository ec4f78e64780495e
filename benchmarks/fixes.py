"""The time of `inspector fix`, as a multiple of one run of the program."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BRANCH = """
import torch
@torch.compile(backend="{}")
def clip(update):
    length = update.norm()
    if length > 1:
        update = update / length
    return update * 0.1
for scale in (0.1, 5.0, 0.2):
    print(clip(scale * torch.ones(6)).sum().item())
"""
LLAMA = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes)).eval()
model.forward = torch.compile(model.forward, backend="aot_eager")
for length in (5, 7, 9):
    print(model.generate(torch.randint(3, 100, (1, length)), max_new_tokens=4).tolist())
"""
PROGRAMS = {
    "A branch, on aot_eager": BRANCH.format("aot_eager"),
    "A branch, on inductor": BRANCH.format("inductor"),
    "Llama's generate": LLAMA,
}


def timed(folder: str, *words: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    """With an empty disk cache, as each run of `inspector fix` has."""
    with tempfile.TemporaryDirectory() as cache:
        began, environment = time.perf_counter(), os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *words], check=True, **options)
        return time.perf_counter() - began, done


if __name__ == "__main__":
    for title, source in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "program.py").write_text(source)
            once = min(timed(folder, "program.py")[0] for _ in range(2))
            whole, done = timed(folder, "-m", "inspector", "fix", "program.py")
        runs = done.stderr.count("inspector: Run ")
        print(f"{title}: {once:.1f} s, and {whole / once:.1f} times that in {runs} runs")
        print(" ", done.stdout.splitlines()[0])
