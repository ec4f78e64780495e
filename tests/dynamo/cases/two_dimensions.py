"""Length changes, then the number of rows. Each dimension has a history of its own, and the fix covers both."""

import torch


def make():
    def pool(tokens):
        return tokens.float().mean(1)

    return pool


def drive(f):
    for shape in [(4, 18), (4, 16), (2, 16)]:
        f(torch.ones(shape, dtype=torch.long))


def right(rec):
    """The advice covers dimensions 0 and 1 of tokens."""
    advice = " ".join(finding.fix or "" for finding in rec.findings)
    both = (
        ("tokens, 0" in advice and "tokens, 1" in advice)
        or "tokens, [0, 1]" in advice
        or "tokens, (0, 1)" in advice
    )
    return both or "dynamic=True" in advice


EXPECT = {
    "outcomes": ["compile", "recompile", "recompile"],
    "causes": [["shape", "tokens"]],
    "never": ["18 → 16 → 2"],
    "fix": "Mark dimensions 0 and 1 of tokens dynamic, or pass dynamic=True.",
}
