"""Edits that look harmless and are not, and what a proof says."""

import pytest
import torch

pytestmark = pytest.mark.portable

ITEM = "torch._dynamo.config.capture_scalar_outputs = False"
MASK = "torch._dynamo.config.capture_dynamic_output_shape_ops = False"
COUNTER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0
    def forward(self, x):
        self.steps += 1
        return x * self.steps
net = torch.compile(Net(), backend="eager")
for _ in range(3):
    net(torch.ones(2))
"""
RATE = """
weight = nn.Parameter(torch.ones(3))
opt = torch.optim.Adam([weight], lr=0.1)
step = torch.compile(opt.step, backend="aot_eager")
for epoch in range(2):
    for group in opt.param_groups:
        group["lr"] = 0.1 / (1 + epoch)
    weight.square().sum().backward()
    step()
"""

#: A program, the edit that must stay a suggestion, and a part of the reason.
HARMFUL = {
    "a result that becomes a tensor": (
        f"""
        {ITEM}
        @torch.compile(backend="eager")
        def peak(x):
            top = x.max().item()
            return x + 1, top
        result = peak(torch.ones(3))
        """,
        "Keep the value a tensor",
        "`result[1]` is of type Tensor, not float",
    ),
    "a mutation that becomes a tensor": (
        f"""
        {ITEM}
        seen = []
        @torch.compile(backend="eager")
        def note(x):
            seen.append(x.max().item())
            return x + 1
        note(torch.ones(3))
        """,
        "Keep the value a tensor",
        "`seen[0]` after the call is of type Tensor",
    ),
    "a sum that overflows its bytes": (
        f"""
        {ITEM}
        @torch.compile(backend="eager")
        def scale(image):
            return image / (image.max().item() + 1)
        scale(torch.arange(9, dtype=torch.uint8))
        """,
        "Keep the value a tensor",
        "With ",
    ),
    "a gradient where there was none": (
        """
        a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        @torch.compile(backend="aot_eager")
        def route(x):
            x = x.sin()
            if x.sum() > 0:
                x = x * a
            else:
                x = x * b
            return x
        route(torch.ones(2)).sum().backward()
        """,
        "torch.where",
        "the gradient of `b`",
    ),
    "a gradient that is NaN only when a guard fires": (
        """
        @torch.compile(backend="aot_eager")
        def block(x, w):
            y = (x * w).exp()
            if not torch.isfinite(y).all():
                y = x * w
            return y.sum()
        block(torch.randn(4), torch.ones(4))
        """,
        "torch.cond",
        "the gradient of",
    ),
    "a side that no input takes": (
        """
        @torch.compile(backend="eager")
        def rare(x):
            y = x.sin()
            if y.sum() == 1.234567:
                y = y * 2
            return y + 1
        rare(torch.ones(3))
        """,
        "torch.where",
        "takes both sides of the branch at In[2] line 5",
    ),
    "a result that is the caller's own tensor on one side": (
        """
        @torch.compile(backend="eager")
        def halve(x):
            if x.sin().sum() > 1:
                return x / 2
            return x
        halve(torch.ones(3))
        """,
        "torch.where",
        "no longer shares memory with `x`",
    ),
    "a view that would be of a copy": (
        """
        first = torch.compile(lambda table: table[0], backend="aot_eager")
        first(torch.ones(3, 3)), first(torch.ones(3, 3).t())
        """,
        ".contiguous()",
        "no longer shares memory with `table`",
    ),
    "a write under a flag that the run never sets": (
        """
        @torch.compile(backend="eager")
        def total(x, clear=False):
            if clear:
                x.zero_()
            return x.sum()
        total(torch.ones(3, 3)), total(torch.ones(3, 3).t())
        """,
        ".contiguous()",
        "writes into `x`",
    ),
    "a dtype that cannot hold other data": (
        """
        total = torch.compile(lambda x: x.float().sum(), backend="eager")
        total(torch.ones(2, dtype=torch.uint8)), total(torch.ones(2, dtype=torch.int64))
        """,
        ".to(torch.uint8)",
        "With ",
    ),
    "a mask on the wrong axis": (
        f"""
        {MASK}
        @torch.compile(backend="eager")
        def total(rows, keep):
            return rows[keep].sum() * 2
        total(torch.rand(1, 3), torch.tensor([True]))
        """,
        "Mask with",
        "With ",
    ),
    "a mean whose sum overflows in half precision": (
        f"""
        {MASK}
        @torch.compile(backend="eager")
        def mean_loss(losses):
            return losses[losses > 0].mean() * 2
        mean_loss(torch.rand(8192).half())
        """,
        "Mask with",
        "inf",
    ),
    "a loop that never ends on other data": (
        f"""
        {ITEM}
        @torch.compiler.disable
        def settle(value):
            while value > 1:
                value = value / 2
            return value
        @torch.compile(backend="eager")
        def scale(image):
            return image / (image.max().item() + 1), settle(image.float().sum() / image.sum().ne(0))
        scale(torch.arange(9, dtype=torch.uint8))
        """,
        "Keep the value a tensor",
        "",
    ),
    "printing that is put off past a write": (
        """
        @torch.compile(backend="eager")
        def bump(x):
            y = x * 2
            print(y)
            same = y
            return same.add_(1)
        bump(torch.ones(1))
        """,
        "reorderable",
        "it prints 'tensor([3.])",
    ),
    "printing that is put off past a write that no call made": (
        """
        @torch.compile(backend="eager")
        def bump(x):
            y = x * 2
            print(y)
            return y.add_(1) if x.dim() > 1 else y + 1
        bump(torch.ones(1))
        """,
        "reorderable",
        "A later line writes into `y`",
    ),
    "a mark on a size that the code branches on": (
        """
        @torch.compile(backend="eager")
        def total(x):
            y = x.sin()
            return sum(y.unbind()) if len(x) > 100 else y.sum()
        for size in (3, 4):
            total(torch.ones(size))
        """,
        "_dynamo.mark_dynamic",
        "<= 100",
    ),
    "a counter that other code reads": (
        COUNTER + "def metadata(net):\n    return {'steps': net.steps}",
        "in a buffer",
        "In[2] line 13 could see",
    ),
    "a counter that other code reads by its name": (
        COUNTER + "print(getattr(net, 'steps'))",
        "in a buffer",
        "In[2] line 12 could see",
    ),
    "a rate that is saved in a variable": (
        RATE + 'base = opt.param_groups[0]["lr"]',
        "the learning rate",
        "line 10 could see",
    ),
    "a rate that goes into a checkpoint": (
        RATE + "saved = opt.state_dict()",
        "the learning rate",
        "could see",
    ),
    "a number in a dict": (
        """
        state = {"heat": 1.0}
        cool = torch.compile(lambda x: x / state["heat"], backend="eager")
        for state["heat"] in (0.5, 0.2):
            cool(torch.ones(2))
        """,
        "Keep `state['heat']`",
        "container",
    ),
    "a mark that another function would see": (
        """
        total = torch.compile(lambda x: x.sum(), backend="eager")
        @torch.compile(backend="eager")
        def mean(x):
            return x.mean()
        for size in (4, 1):
            x = torch.ones(size)
            total(x), mean(x)
        """,
        "mark_unbacked",
        "Another compiled function",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "edit", "why"), HARMFUL.values(), ids=HARMFUL)
def test_an_edit_that_may_do_harm_stays_a_suggestion_with_its_reason(
    notebook, monkeypatch, source, edit, why
):
    # As for a script, where marks come before `dynamic=True`.
    monkeypatch.setattr("inspector.fixing.edits.arguments.MarkDynamic.reaches_live_objects", True)
    repair = notebook.fix(source)
    rejected = [each for finding in notebook.recording.findings for each in finding.rejected]
    refused = [each for each in rejected if edit in each.edit and why in each.objection]
    assert refused, str(notebook.recording)
    assert refused[0].objection in str(notebook.recording)
    assert not [each for each in repair.attempts if edit in each.edit and not each.objection]


UNSAFE = {
    "a write would go to a copy": """
        @torch.compile(backend="eager")
        def bump(x):
            return x.add_(1).sum()
        bump(torch.ones(3, 3)), bump(torch.ones(3, 3).t())
        """,
    "a side that is never taken has another shape": """
        @torch.compile(backend="eager")
        def shrink(x):
            y = x + 1
            if y.sum() < 0:
                y = y.sum()
            return y * 2
        shrink(torch.ones(3))
        """,
    "a side that is never taken has another dtype": """
        @torch.compile(backend="eager")
        def narrow(x):
            y = x + 1
            if y.sum() < 0:
                y = y.half()
            return y * 2
        narrow(torch.ones(3))
        """,
    "a side that is never taken leaves the caller's tensor to be written": """
        @torch.compile(backend="eager")
        def bump(x):
            if x.sum() > 1:
                x = x / 2
            return x.add_(1)
        bump(torch.ones(3))
        """,
    "a test that keeps the next from failing": """
        @torch.compile(backend="eager")
        def weigh(x, weight):
            x = x + 1
            if weight is None or weight.sum() < 0:
                x = x * 2
            return x
        weigh(torch.ones(3), torch.ones(3))
        """,
    "a side that is never taken draws once for two values": """
        @torch.compile(backend="eager")
        def jitter(x, y):
            x = x + 1
            if x.sum() < 0:
                x = x + torch.randn_like(x)
                y = y + x
            return x, y
        jitter(torch.ones(3), torch.ones(3))
        """,
    "a side that is never taken raises": """
        @torch.compile(backend="eager")
        def guard(x):
            if x.isnan().any():
                raise ValueError("NaN")
            return x + 1
        guard(torch.ones(3))
        """,
}


@pytest.mark.slow
@pytest.mark.parametrize("source", UNSAFE.values(), ids=UNSAFE)
def test_what_a_run_would_not_show_is_never_patched(notebook, source):
    assert notebook.fix(source).patch is None, str(notebook.recording)
    assert all(each.patch is each.proof is None for each in notebook.recording.findings)


@pytest.mark.slow
def test_a_proof_names_only_what_it_compared(notebook):
    source = """
        @torch.compile(backend="aot_eager")
        def clip(x):
            y = x.sin()
            if y.sum() > 1:
                y = y / 2
            return y + 1
        result = clip(torch.ones(3, requires_grad=True))
        """
    proof = notebook.fix(source).proof
    assert (proof.compared, proof.calls_compared) == (("results",), 1)
    assert f"Results agree in 1 call, and in eager mode on {proof.inputs_compared} " in str(
        notebook.recording
    )
    assert notebook.fix(f"{source}result.sum().backward()").proof.compared == (
        "results",
        "gradients",
    )


SCHEDULERS = {
    "step": lambda s, o: s.StepLR(o, 2),
    "cosine": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3),
    "lambda": lambda s, o: s.LambdaLR(o, lambda n: 1 / (n + 1)),
    "one cycle": lambda s, o: s.OneCycleLR(o, 0.1, 20),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 3),
    "sequence": lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1), s.ExponentialLR(o, 0.5)], [4]),
    "chain": lambda s, o: s.ChainedScheduler([s.ConstantLR(o), s.CosineAnnealingLR(o, 9)]),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_torchs_schedulers_treat_a_tensor_rate_as_they_do_a_number(make):
    """A replay runs no scheduler, so the edit of a learning rate rests on this."""

    def rates(rate):
        optimizer = torch.optim.SGD([torch.zeros(1)], rate)
        scheduler = make(torch.optim.lr_scheduler, optimizer)
        for _ in range(12):
            optimizer.step()
            scheduler.step()
            yield float(optimizer.param_groups[0]["lr"])

    assert list(rates(torch.tensor(0.1))) == pytest.approx(list(rates(0.1)), rel=1e-5, abs=1e-9)
