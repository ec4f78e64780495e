"""Torch's own counts of frames, graphs and breaks, and its cache keys, ignore a recording."""

import colorsys
import contextlib
import importlib
import re
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import inspector
from inspector.observe import hub
from inspector.observe.patches import Patches

X = torch.ones(2, 4)
PROGRAMS = {}


def program(make):
    """`make` takes a folder and builds the model. What it returns runs it, and gives numbers."""
    PROGRAMS[make.__name__] = make
    return make


def compile_(thing, **options):
    return torch.compile(thing, backend="eager", **options)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).sin()

    def step(self, x):
        return self(x * 2).sum()

    def decode(self, x):
        return self.layer(x)


@program
def methods_compiled_in_place(_):
    net = Net()
    wrapper = compile_(net, fullgraph=True)
    net.forward, net.step = wrapper.dynamo_ctx(net.forward), wrapper.dynamo_ctx(net.step)
    return lambda: [net.step(X), net(X), net.step(X)]


@program
def a_hooked_module_inside_a_function(_):
    net = Net()
    net.register_forward_hook(lambda module, inputs, output: output + 1)
    net.layer.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    wrapper, outer = compile_(net), compile_(lambda x: net(x) + 1, fullgraph=True)
    return lambda: [wrapper(X), outer(X), wrapper.decode(X), outer(X), wrapper(X)]


@program
def a_global_hook(_):
    net = Net()
    wrapper, outer = compile_(net), compile_(lambda x: net(x) + 1)

    def run():
        with nn.modules.module.register_module_forward_hook(lambda m, i, output: output * 2):
            return [wrapper(X), outer(X), net(X), outer(X)]

    return run


@program
def a_wrapper_read_inside_a_function(_):
    wrapper = compile_(Net())

    def outer(x):
        x = wrapper.decode(x) + wrapper.layer.bias
        torch._dynamo.graph_break()
        return wrapper(x)

    compiled = compile_(outer)
    return lambda: [wrapper(X), compiled(X), compiled(X)]


@program
def a_module_that_reads_its_own_attributes(_):
    class Counting(Net):
        def forward(self, x):
            return x * len(vars(self))

    wrapper = compile_(Counting())
    return lambda: [wrapper(X), wrapper(X), wrapper(X)]


@program
def calls_from_two_threads(_):
    net = Net()
    net.register_forward_hook(lambda module, inputs, output: output + 1)
    wrapper, results = compile_(net), []

    @torch.compiler.disable
    def let_another_thread_call():
        thread = threading.Thread(target=lambda: results.append(wrapper(X)))
        thread.start()
        thread.join()

    outer = compile_(lambda x: (let_another_thread_call(), net(x))[1])
    return lambda: [wrapper(X), outer(X), outer(X), results[-1]]


@program
def an_import_at_a_break(_):
    def step(x):
        x = x + 1
        importlib.reload(colorsys)
        return x * 2

    compiled = compile_(step)

    def run():
        with Patches() as patches:
            if hub.journals:
                # A recording waits so for each compiler that is not loaded yet.
                patches.when_imported("a_compiler", print)
            return [compiled(X)]

    return run


def with_pytensor(mode):
    import pytensor
    import pytensor.tensor as pt

    vector = pt.dvector("vector")
    double = pytensor.function([vector], vector * 2, mode=mode)
    compiled = compile_(lambda x: torch.as_tensor(double((x + 1).double().numpy()[0])).sin())
    return lambda: [compiled(X), torch.as_tensor(double(np.ones(4))), compiled(X)]


@program
def a_pytensor_function_inside(_):
    return with_pytensor("CVM")


@program
def a_pytensor_function_on_torch_inside(_):
    return with_pytensor(inspector.mode(backend="eager"))


@program
def lightning_fit(folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).pow(2).mean()

        def validation_step(self, batch):
            self.log("loss", self(batch).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, batches = compile_(Model()), torch.utils.data.DataLoader(torch.ones(6, 4), 2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}

    def run():
        trainer = lightning.Trainer(
            accelerator="cpu", default_root_dir=folder, max_epochs=1, **quiet
        )
        trainer.fit(model, batches, batches)
        return [model.net.layer.weight]

    return run


@program
def transformers_trainer(folder):
    import transformers

    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 4
    options = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=2,
        per_device_train_batch_size=2,
        torch_compile_backend="eager",
        save_strategy="no",
        report_to=[],
    )

    def run():
        trainer = transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        return [model.lm_head.weight, torch.tensor(trainer.evaluate()["eval_loss"])]

    return run


def counts():
    kinds = ("frames", "stats", "graph_break", "unimplemented")
    named = ((kind, *item) for kind in kinds for item in counters[kind].items())
    return {(kind, re.sub(r"0x\w+", "", name)): count for kind, name, count in named}


def started(make, folder):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    return make(folder)


def outcome(make, folder, surroundings):
    with surroundings():
        results = started(make, folder)()
    return [each.tolist() for each in results], counts(), torch.rand(1).item()


SLOW = ("lightning_fit", "transformers_trainer")
CASES = [pytest.param(n, marks=[pytest.mark.portable] * (n in SLOW)) for n in PROGRAMS]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_torch_counts_the_same_with_and_without_a_recording(name, tmp_path):
    # Libraries warn and import on their first run only.
    outcome(PROGRAMS[name], tmp_path, contextlib.nullcontext)
    plain = outcome(PROGRAMS[name], tmp_path, contextlib.nullcontext)
    assert plain[1]["stats", "unique_graphs"]
    assert outcome(PROGRAMS[name], tmp_path, inspector.record) == plain


@pytest.mark.parametrize("first", ["plain", "recorded"])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in SLOW])
def test_entries_serve_on_both_sides_of_a_recording(name, first, tmp_path):
    def graphs(*surroundings):
        run = started(PROGRAMS[name], tmp_path)
        for surrounding in surroundings:
            with surrounding():
                run()
        return counters["stats"]["unique_graphs"]

    order = [contextlib.nullcontext, inspector.record][:: 1 if first == "plain" else -1]
    assert graphs(*order) == graphs(contextlib.nullcontext, contextlib.nullcontext)


@pytest.mark.slow
def test_a_recording_has_the_same_keys_in_the_disk_cache():
    def lookups(surroundings):
        torch._dynamo.reset()
        counters.clear()
        net = Net()
        net.register_forward_hook(lambda module, inputs, output: output + 1)
        with surroundings():
            torch.compile(net).decode(X)
            torch.compile(lambda x: net(x).sum())(X).backward()
        both = counters["inductor"] + counters["aot_autograd"]
        return {name: count for name, count in both.items() if "cache_" in name}

    lookups(contextlib.nullcontext)
    warm = lookups(contextlib.nullcontext)
    assert warm["autograd_cache_hit"] and "fxgraph_cache_miss" not in warm
    assert lookups(inspector.record) == warm


def test_a_forecast_does_not_see_our_watcher():
    net = Net()
    net.register_forward_hook(lambda module, inputs, output: output + 1)
    wrapper, outer = compile_(net), compile_(lambda x: net(x) + 1)
    with inspector.record():
        outer(X), wrapper(X)
        assert inspector.would_recompile(outer, X) == []


def test_a_module_whose_forward_is_compiled_is_not_called_uncompiled(tmp_path):
    with inspector.record() as rec:
        methods_compiled_in_place(tmp_path)()
    assert not rec.findings
