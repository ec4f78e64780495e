"""What `tune` gains over plain `torch.compile` on ten architectures, confirmed in new processes."""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import torch
from filelock import FileLock

import inspector
from inspector.rerun.timing import Timer, as_trial

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TEXT = {"vocab_size": 2000, "use_cache": False, "pad_token_id": 0}
_SIZES = {"hidden_size": 256, "intermediate_size": 1024}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4}
_RESNET = {"layer_type": "basic", "depths": [1, 1, 1, 1], "hidden_sizes": [32, 64, 128, 256]}
_CONVNEXT = {"depths": [1, 1, 1, 1], "hidden_sizes": [32, 64, 128, 256]}
_T5 = {"d_model": 256, "d_ff": 1024, "num_layers": 1, "num_heads": 4}
#: By name: transformers' type of model, its sizes, and whether it is trained.
MODELS: dict[str, tuple[str, dict[str, Any], bool]] = {
    "bert": ("bert", _TEXT | _SIZES, False),
    "gpt2": ("gpt2", _TEXT | {"n_embd": 256, "n_layer": 2, "n_head": 4}, False),
    "llama": ("llama", _TEXT | _SIZES, False),
    "t5": ("t5", _TEXT | _T5, False),
    "vit": ("vit", _SIZES | {"image_size": 64, "patch_size": 16}, False),
    "resnet": ("resnet", _RESNET, False),
    "convnext": ("convnext", _CONVNEXT, False),
    "bert-training": ("bert", _TEXT | _SIZES | {"num_hidden_layers": 1}, True),
    "llama-training": ("llama", _TEXT | _SIZES | {"num_hidden_layers": 1}, True),
    "resnet-training": ("resnet", _RESNET | {"depths": [1, 1], "hidden_sizes": [32, 64]}, True),
}


def made(name: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """With random weights. Inference takes one sample, as a service does, and training eight."""
    import transformers

    kind, sizes, is_trained = MODELS[name]
    torch.manual_seed(0)
    torch.set_grad_enabled(is_trained)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    batch = 8 if is_trained else 1
    given = {"pixel_values": torch.randn(batch, 3, 64, 64)}
    if "vocab_size" in sizes:
        names = ["input_ids", "decoder_input_ids"][: 1 + (kind == "t5")]
        given = {each: torch.randint(2, 2000, (batch, 32)) for each in names}
    return model.to(DEVICE).train(is_trained), {k: v.to(DEVICE) for k, v in given.items()}


def search(name: str, allow: str, seconds: int, file: str) -> None:
    model, given = made(name)
    began = perf_counter()
    options = {"backward": MODELS[name][2], "seconds": seconds, "allow": allow.split()}
    inspector.tune(model, kwargs=given, **options).save(file)
    print(perf_counter() - began)


def confirm(name: str, file: str) -> None:
    (tuning,) = inspector.load(file).tunings
    (plain, given), (other, _) = made(name), made(name)

    def stepping(fn: Any, model: torch.nn.Module) -> Callable[[], None]:
        def step() -> None:
            result = fn(**given)[0]
            if result.requires_grad:
                model.zero_grad()
                result.backward(torch.ones_like(result))

        for _ in range(3):
            step()
        return step

    # The chosen one first, since a flag of its own may be no part of the cache's key.
    ours = stepping(tuning.best.apply(other), other)
    theirs = stepping(torch.compile(plain, options={"comment_origin": True}), plain)
    with FileLock(Path(file).with_name("timing.lock")):
        print(Timer(DEVICE).paired(as_trial(theirs), as_trial(ours), 3).ratio)


def in_new_process(*arguments: object) -> float:
    command = [sys.executable, "-m", __spec__.name, "--child", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{arguments} failed:\n{done.stderr[-3000:]}")
    return float(done.stdout.split()[-1])


def main(names: list[str], seconds: int, jobs: int) -> None:
    # Weights that are being trained cannot be frozen, so one search serves both columns.
    runs = [(n, allow) for n in names for allow in ("", "frozen_weights")[: 2 - MODELS[n][2]]]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        files = {run: f"{folder}/{'-'.join(run)}.inspector" for run in runs}
        took = list(pool.map(lambda run: in_new_process(*run, seconds, files[run]), runs))
        gains = {}
        confirmed = pool.map(lambda run: in_new_process(run[0], files[run]), runs)
        for run, spent, gain in zip(runs, took, confirmed, strict=True):
            (tuning,), gains[run] = inspector.load(files[run]).tunings, gain
            told = f"{gain:.2f}x (said {tuning.speedup:.2f}x), {len(tuning.trials)} trials"
            print(f"{run[0]:16}{run[1]:15}{told} in {spent:.0f} s: {tuning.best.name}", flush=True)
    for allow in ("", "frozen_weights"):
        own = [gains.get((name, allow), gains[name, ""]) for name in names]
        mean = geometric_mean(own)
        print(f"{DEVICE}, allow={allow.split()}: {mean:.2f}x plain compile, least {min(own):.2f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    match sys.argv[1:]:
        case ["--child", name, allow, seconds, file]:
            search(name, allow, int(seconds), file)
        case ["--child", name, file]:
            confirm(name, file)
        case _:
            parser = argparse.ArgumentParser(description=__doc__)
            parser.add_argument("names", nargs="*", default=list(MODELS), metavar="MODEL")
            parser.add_argument("--seconds", type=int, default=300, help="for each search")
            parser.add_argument("--jobs", type=int, default=1, help="searches at a time")
            main(**vars(parser.parse_args()))
