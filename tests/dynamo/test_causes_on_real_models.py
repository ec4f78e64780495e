"""Our causes against the guards that torch itself lists as failed, on real architectures."""

import logging
import re

import pytest
import torch

import inspector

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")

SIZES = {
    16: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim intermediate_size d_ff"
    " ffn_dim hidden_dim moe_intermediate_size",
    1: "num_hidden_layers num_layers n_layer n_layers",
    2: "num_attention_heads num_heads n_head n_heads num_key_value_heads",
    8: "head_dim d_kv",
    32: "vocab_size",
}
LONG_ROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [2.0] * 4,
    },
}
ARCHITECTURES = "albert bert bloom distilbert falcon gemma2 gpt2 gpt_neox llama mixtral opt phi3"
#: How torch words a failed guard, and the kind of cause that must then be among ours.
KINDS = {
    "size mismatch": "shape",
    "dtype mismatch": "dtype",
    "stride mismatch": "stride",
    "GLOBAL_STATE changed: grad_mode": "grad_mode",
}


def small(kind):
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    sizes |= {name: 1 for name in defaults if name.endswith("token_id")}
    settings = {name: size for name, size in sizes.items() if type(defaults.get(name)) is int}
    settings |= {"use_cache": False} | (LONG_ROPE if kind == "phi3" else {})
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))


@pytest.fixture
def failed_guards(caplog):
    """Gives torch's list since it was last asked: for each recompile, the text by entry."""
    logger = torch._logging.getArtifactLogger("torch._dynamo.guards", "recompiles_verbose")
    torch._logging.set_logs(recompiles_verbose=True)
    logger.addHandler(caplog.handler)
    caplog.handler.setLevel(logging.DEBUG)

    def since():
        texts = [each for each in dict.fromkeys(caplog.messages) if "Recompiling function" in each]
        caplog.clear()
        return [dict(re.findall(r"- (\d+/\d+): (.*)", text)) for text in texts]

    yield since
    logger.removeHandler(caplog.handler)
    torch._logging.set_logs()


@pytest.mark.portable
@pytest.mark.parametrize("kind", ARCHITECTURES.split())
def test_each_cause_is_a_failed_guard_and_each_failed_guard_has_its_cause(kind, failed_guards):
    model, ids = small(kind).eval(), torch.ones(2, 6, dtype=torch.long)
    compiled = torch.compile(model, backend="eager", dynamic=False)
    # Torch stops at an entry's first failed guard, so it may leave out what a step changes.
    steps = [
        (lambda: compiled(ids), ""),
        (lambda: compiled(ids), ""),
        (lambda: compiled(ids.int()), "dtype"),
        (lambda: compiled(ids[:, :5].contiguous()), "shape"),
        (lambda: torch.enable_grad()(compiled)(ids), "grad_mode"),
    ]
    compared = 0
    with torch.no_grad(), inspector.record() as rec:
        for step, change in steps:
            step()
            listed = failed_guards()
            ours = [each for each in rec.calls[-1].compilations if each.previous and each.causes]
            ours = ours if rec.calls[-1].outcome == "recompile" else []
            assert len(ours) == len(listed)
            for compilation, by_entry in zip(ours, listed, strict=True):
                guard, causes = by_entry[compilation.previous], compilation.causes
                named = [each for each in causes if re.findall(r"\w+", each.name)[-1] in guard]
                assert all(each in named or each.kind == change for each in causes)
                wanted = [our_kind for words, our_kind in KINDS.items() if words in guard]
                assert {each.kind for each in causes} >= set(wanted) and (wanted or named)
                compared += 1
    assert compared >= 3
