"""A user wraps a model in torch.compile and calls its generate method. The wrapper hands that method to the
original module, whose forward is not compiled, so no graph is ever built or run."""

import torch


class Storyteller(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.step = torch.nn.Linear(4, 4)

    def forward(self, state):
        return self.step(state).tanh()

    @torch.no_grad()
    def generate(self, state, length):
        for _ in range(length):
            state = self(state)
        return state


def run():
    model = torch.compile(Storyteller(), backend="eager")
    for _ in range(2):
        model.generate(torch.ones(1, 4), 3)


def right(rec):
    """Nothing was compiled, and a finding or a note names the model or the method that went around it."""
    told = " ".join(
        [f"{finding.message} {finding.fix}" for finding in rec.findings] + list(map(str, rec.notes))
    )
    return not rec.compilations and ("generate" in told or "Storyteller" in told)


EXPECT = {
    "outcomes": None,
    "fix": "Compile the module in place with model.compile(), or compile model.forward.",
}
