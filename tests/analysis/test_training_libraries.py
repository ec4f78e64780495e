"""Advice under accelerate, peft, sentence-transformers and checkpoints, followed as written."""

import re

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin
from peft.utils import hotswap
from torch import nn
from torch.utils.checkpoint import checkpoint

import inspector

IDS = torch.ones(2, 6, dtype=torch.long)
DYNAMIC = "ACCELERATE_DYNAMO_USE_DYNAMIC"
SIDE_EFFECTS = "skip_fwd_side_effects_in_bwd_under_checkpoint"


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """Undoes what an `Accelerator` or a piece of advice sets for the whole process."""
    monkeypatch.setenv(DYNAMIC, "")
    monkeypatch.delenv(DYNAMIC)
    with torch._dynamo.config.patch({SIDE_EFFECTS: False}):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def compile_(fn, **options):
    return torch.compile(fn, backend="eager", **options)


def recorded(program, *args):
    torch._dynamo.reset()
    AcceleratorState._reset_state(reset_partial_state=True)
    with inspector.record() as rec:
        program(*args)
    return rec


def code_in(fix):
    return re.findall(r"`([^`]+)`", fix)


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora(target, **options):
    return peft.LoraConfig(target_modules=[target], init_lora_weights=False, **{"r": 2} | options)


def adapted_layer(**options):
    torch.manual_seed(0)
    return peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), lora("0", **options)).eval()


@pytest.mark.parametrize("compiler", ["accelerate", "user"])
def test_mixed_precision_keeps_the_callers_names(compiler):
    def train(line):
        backend = "eager" if compiler == "accelerate" else "no"
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision="bf16", dynamo_backend=backend, gradient_accumulation_steps=2
        )
        model = nn.Sequential(nn.Linear(4, 2))
        model = accelerator.prepare(compile_(model) if compiler == "user" else model)
        for rows in (torch.ones(4, 4), torch.ones(3, 4)):
            exec(line, {"rows": rows, "torch": torch})
            with accelerator.accumulate(model):
                accelerator.backward(model(rows).sum())

    (finding,) = recorded(train, "").findings
    assert code_in(finding.fix)[0] == "torch._dynamo.mark_dynamic(rows, 0)"
    assert recorded(train, code_in(finding.fix)[0]).findings == []


@pytest.mark.slow
def test_regions_that_accelerate_compiles_are_made_dynamic_through_it():
    def train(line, options):
        exec(f"import os\n{line}")
        plugin = TorchDynamoPlugin(backend="eager", use_regional_compilation=True, **options)
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", dynamo_plugin=plugin)
        model = accelerator.prepare(llama())
        for length in (5, 6):
            model(input_ids=IDS[:, :length].clone())

    (finding,) = recorded(train, "", {}).findings
    assert finding.fix.startswith("`transformers` makes") and "TorchDynamoPlugin" in finding.fix
    (line,) = (code for code in code_in(finding.fix) if DYNAMIC in code)
    assert recorded(train, "", {"dynamic": True}).findings == []
    assert recorded(train, line, {}).findings == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_regional", [True, pytest.param(False, marks=pytest.mark.portable)])
def test_lora_with_gradient_checkpointing_becomes_whole_and_still_trains(is_regional):
    def train(lines):
        model = llama()
        if not lines:
            model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, lora("q_proj")).train()
        exec("\n".join(lines), {"model": model, "torch": torch})
        plugin = TorchDynamoPlugin(backend="eager", use_regional_compilation=is_regional)
        accelerator = accelerate.Accelerator(cpu=True, dynamo_plugin=plugin)
        prepared = accelerator.prepare(model)
        accelerator.backward(prepared(input_ids=IDS, labels=IDS).loss)
        gradients.append([each.grad for each in model.parameters() if each.requires_grad])

    gradients = []
    found = recorded(train, []).findings
    assert found and all(each.location and each.location.file == __file__ for each in found)
    assert not any("No fix" in each.fix for each in found)
    codes = (code for each in found for code in code_in(each.fix))
    lines = [code for code in codes if code.startswith(("model.", "torch."))]
    assert recorded(train, lines).findings == []
    assert all(each is not None for each in gradients[1])
    torch.testing.assert_close(*gradients)


def test_switching_adapters_is_accepted_and_needs_no_edit_of_peft():
    model, x = adapted_layer(), torch.ones(2, 4)
    model.add_adapter("other", lora("0"))
    compiled = compile_(model.eval())
    with torch.no_grad(), inspector.record() as rec:
        compiled(x)
        model.set_adapter("other")
        compiled(x)
        with model.disable_adapter():
            compiled(x)
        model.merge_adapter()
        compiled(x)
    assert len(rec.findings) == 3
    for finding in rec.findings:
        assert finding.accepts and "hotswap_adapter" in finding.fix and "self." not in finding.fix


def test_an_argument_that_peft_takes_by_position_has_the_callers_name():
    compiled = compile_(adapted_layer())
    with inspector.record() as rec:
        for rows in (torch.ones(2, 4), torch.ones(3, 4)):
            compiled(rows)
    assert code_in(rec.findings[0].fix) == ["torch._dynamo.mark_dynamic(rows, 0)"]


def test_a_hot_swap_is_prepared_for(tmp_path):
    other, x = adapted_layer(lora_alpha=3), torch.ones(2, 4)
    other.save_pretrained(tmp_path)

    @torch.no_grad()
    def serve(line):
        model = adapted_layer()
        exec(line, vars(hotswap) | {"model": model, "rank": 2})
        compiled = compile_(model)
        compiled(x)
        hotswap.hotswap_adapter(model, str(tmp_path), "default", "cpu")
        torch.testing.assert_close(compiled(x), other(x))

    (finding,) = recorded(serve, "").findings
    assert recorded(serve, code_in(finding.fix)[0]).findings == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_sentence_transformer_is_compiled_for_texts_of_any_length(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertTokenizer({w: i for i, w in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)

    def embed(line):
        scope = {"model": library.SentenceTransformer(str(tmp_path), device="cpu"), "torch": torch}
        exec(line, scope)
        for text in ("a a", "a a a"):
            scope["model"].encode([text, "a"])

    (bypass,) = recorded(embed, "model = torch.compile(model, backend='eager')").findings
    (line,) = (code for code in code_in(bypass.fix) if code.startswith("model.forward"))
    assert len(recorded(embed, f"{line[:-1]}, backend='eager', dynamic=True)").compilations) == 1
    (sizes,) = recorded(embed, "model.compile(backend='eager')").findings
    assert code_in(sizes.fix)[-1] == "dynamic=True"
    assert bypass.location.file == sizes.location.file == __file__
    assert recorded(embed, "model.compile(backend='eager', dynamic=True)").findings == []


def wave(x):
    return x.sin().cos()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_compiled_code_is_no_error(reentrant):
    compiled, x = torch.compile(wave, backend="aot_eager"), torch.ones(3, requires_grad=True)
    with inspector.record() as rec:
        for _ in range(2):
            checkpoint(compiled, x, use_reentrant=reentrant).sum().backward()
    assert len(rec.calls) == 4 and not any(each.outcome == "error" for each in rec.calls)
    assert all(each.accepts and each.location.file == __file__ for each in rec.findings)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_break_inside_a_checkpoint_leaves_all_of_its_function_eager(reentrant):
    def block(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y

    def net(x, inner):
        return checkpoint(inner, x.exp(), use_reentrant=reentrant).tanh()

    x = torch.ones(3, requires_grad=True)
    assert recorded(compile_(net), x, wave).findings == []
    rec = recorded(compile_(net), x, block)
    (finding,) = rec.findings
    assert "the whole checkpointed function runs eagerly" in finding.message
    assert "y.sum() > 0" in finding.location.code and len(rec.compilations) == 2


def test_a_side_effect_in_a_checkpoint_is_run_once_and_the_advice_says_so():
    def block(x):
        seen.append(1)
        return x.sin()

    def net(x):
        return checkpoint(block, x, use_reentrant=False).cos()

    def train():
        seen.clear()
        torch.compile(net, backend="aot_eager")(torch.ones(3, requires_grad=True)).sum().backward()

    seen = []
    (finding,) = recorded(train).findings
    assert "changes something outside itself" in finding.message and seen == [1, 1]
    assert "forward pass only" in finding.fix
    exec(code_in(finding.fix)[0])
    assert recorded(train).findings == [] and seen == [1]


def test_a_variable_after_a_nested_break_has_its_own_name():
    def inner(x, word):
        x = x + 1
        torch._dynamo.graph_break()
        return x * len(word)

    def outer(x, text):
        return inner(x.sin(), text).cos()

    with torch._dynamo.config.patch(nested_graph_breaks=True), inspector.record() as rec:
        for text in ("a", "bb"):
            compile_(outer)(torch.ones(2), text)
    assert rec.calls[1].causes[-1].name == "word"
    assert [each.location.code for each in rec.breaks] == ["torch._dynamo.graph_break()"]
