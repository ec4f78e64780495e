"""Real models with random weights. The recording must be whole, and in the user's names."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import inspector

transformers = pytest.importorskip("transformers")

OPAQUE = re.compile(r"\b[LG]\[|___|\b_modules\b|\bargs\[\d")
SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}


def assert_readable(rec):
    assert rec.notes == []
    for call in rec.calls:
        assert bool(call.causes) == (call.outcome == "recompile")
        assert all(cause.kind != "other" and cause.before != cause.after for cause in call.causes)
    assert not OPAQUE.search(str(rec)), str(rec)
    assert len(rec.findings) <= 8, str(rec)
    for compilation in rec.compilations:
        ops = [node for node in compilation.stages["aten"].nodes if node.kind == "op"]
        assert sum(bool(node.location) for node in ops) >= 0.8 * len(ops)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_generate(family):
    config = getattr(transformers, f"{family}Config")(**SMALL, intermediate_size=16)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.forward = torch.compile(model.forward, backend="aot_eager")
    with inspector.record() as rec:
        model.generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=4, min_new_tokens=4)
    assert_readable(rec)
    assert [rec.calls[i].outcome for i in (0, 1, 3)] == ["compile", "recompile", "hit"]
    assert any(cause.name == "input_ids" for cause in rec.calls[1].causes)


@pytest.mark.slow
def test_vit():
    config = transformers.ViTConfig(**SMALL, intermediate_size=16, image_size=16, patch_size=8)
    compiled = torch.compile(transformers.ViTModel(config), backend="aot_eager")
    with inspector.record() as rec:
        for batch in (2, 3):
            compiled(pixel_values=torch.ones(batch, 3, 16, 16)).pooler_output.sum().backward()
    assert_readable(rec)
    assert [cause.name for cause in rec.calls[1].causes] == ["pixel_values"]


def test_checkpointing():
    layer = torch.nn.Linear(4, 4)

    def block(x):
        return layer(x).sigmoid()

    compiled = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False).sum(), backend="aot_eager"
    )
    with inspector.record() as rec:
        compiled(torch.ones(2, 4)).backward()
    assert_readable(rec)
    stages = rec.compilations[0].stages
    (again,) = [node for node in stages["backward"].nodes if node.op == "aten.sigmoid.default"]
    assert again.location.code == "return layer(x).sigmoid()"
