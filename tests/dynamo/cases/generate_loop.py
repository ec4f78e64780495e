"""A library's loop makes the tensors whose sizes change. The caller never holds them, so cannot mark them."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def run():
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes)).eval()
    model.forward = torch.compile(model.forward, backend="eager")
    for length in (5, 7):
        model.generate(
            torch.randint(3, 100, (1, length)), max_new_tokens=4, min_new_tokens=4, do_sample=False
        )


EXPECT = {
    "outcomes": None,
    "breaks": None,
    "finding": "dynamic=True",
    "never": [
        "mark_dynamic(past_key_values",
        "mark_dynamic(position_ids",
        "mark_unbacked(position_ids",
    ],
    "fix": "Pass dynamic=True to torch.compile: four graphs become two.",
}
