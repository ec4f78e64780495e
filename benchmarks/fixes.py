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
TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=300))
data = [{"input_ids": torch.randint(1, 300, (n,))} for n in torch.randint(20, 100, (2000,))]
def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "labels": ids}
compiling = dict(torch_compile=True, torch_compile_backend="aot_eager", use_cpu=True)
arguments = TrainingArguments("out", num_train_epochs=9, report_to=[], **compiling)
Trainer(model, arguments, train_dataset=data, data_collator=collate).train()
"""
PROGRAMS = {
    "A branch, on inductor": BRANCH.format("inductor"),
    "Llama's generate": LLAMA,
    "A Trainer job": TRAINER,
}


def timed(folder: str, *words: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    """With an empty disk cache."""
    with tempfile.TemporaryDirectory() as cache:
        began, environment = time.perf_counter(), os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *words], check=True, **options)
        return time.perf_counter() - began, done


if __name__ == "__main__":
    for title, source in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "program.py").write_text(source)
            once = timed(folder, "program.py")[0]
            whole, done = timed(folder, "-m", "inspector", "fix", "program.py")
        edits = done.stderr.count("inspector: Edit ")
        print(f"{title}: {once:.1f} s, and {whole / once:.2f} times that for {edits} edits")
        print(" ", *(line for line in done.stdout.splitlines() if "same results" in line))
