"""Each kind of finding appears, and goes away when its fix is applied."""

import copy

import pytest
import torch

import inspector

X = torch.ones(4)


def compile_(fn, **options):
    return torch.compile(fn, backend="aot_eager", **options)


def varying_size(fixed):
    compiled = compile_(lambda tokens: tokens.sin())
    for length in (3, 5, 7):
        tokens = torch.ones(2, length)
        if fixed:
            torch._dynamo.mark_dynamic(tokens, 1)
        compiled(tokens)


def size_one(fixed):
    compiled = compile_(lambda batch: batch * 2)
    for rows in (6, 1):
        batch = torch.ones(rows, 2)
        (torch._dynamo.decorators.mark_unbacked if fixed else torch._dynamo.mark_dynamic)(batch, 0)
        compiled(batch)


def size_branch(fixed, dynamic=True):
    def halve(x):
        if x.shape[0] > 5:
            return x / 2
        return x / 1

    divide, whole = compile_(lambda x, by: x / by, dynamic=True), compile_(halve, dynamic=dynamic)
    for size in (3, 8):
        x = torch.ones(size)
        divide(x, torch.tensor(2 if size > 5 else 1)) if fixed else whole(x)


def size_branch_from_static(fixed):
    size_branch(fixed, dynamic=None)


def pinned_size(fixed):
    compiled = compile_(lambda rows: sum(rows[i] for i in range(rows.shape[0])))
    for size in (2, 3):
        compiled(torch.ones(4 if fixed else size))


def parameter_shape(fixed):
    flags = ("force_parameter_static_shapes", "force_nn_module_property_static_shapes")
    with torch._dynamo.config.patch(dict.fromkeys(flags, not fixed)):
        for width in (3, 5):
            compile_(torch.nn.Linear(4, width), dynamic=True)(X)


def scalar(fixed):
    compiled = compile_(lambda x, alpha: torch.add(x, x, alpha=1) * alpha)
    for alpha in (0.5, 0.25):
        compiled(X, torch.tensor(alpha) if fixed else alpha)


def number_that_sets_a_size(fixed):
    compiled = compile_(lambda x, keep: x[:keep] + 1, dynamic=fixed or None)
    for keep in (2, 3, 5):
        compiled(torch.ones(9), keep)


def pinned_number(fixed):
    compiled = compile_(lambda x, depth: sum(x.sin() for _ in range(depth)))
    for depth in (2, 3):
        compiled(X, 3 if fixed else depth)


def option_of_a_layer(fixed):
    dropout = torch.nn.Dropout()
    compiled = compile_(lambda x: dropout(x))
    for rate in (0.1, 0.2):
        dropout.p = 0.2 if fixed else rate
        compiled(X)


def swapped_layer(fixed):
    net = torch.nn.Sequential(torch.nn.ReLU())
    compiled = compile_(lambda x: net(x))
    if not fixed:
        compiled(X)
    net[0] = torch.nn.Tanh()
    compiled(X)


def counter(fixed, calls=3):
    class Warmup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            if fixed:
                self.register_buffer("seen", torch.tensor(0))
            else:
                self.seen = 0

        def forward(self, x):
            self.seen = self.seen + 1
            return x / self.seen

    compiled = torch.compile(Warmup(), backend="eager")
    for _ in range(calls):
        compiled(X)


def near_limit(fixed):
    counter(fixed, calls=7)


def limit(fixed):
    counter(fixed, calls=10)


def learning_rate(fixed):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    adam = torch.optim.Adam([weight], lr=torch.tensor(0.1) if fixed else 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.5)
    step = torch.compile(lambda: adam.step(), backend="eager")
    for _ in range(2):
        step()
        schedule.step()


def rerun_own_cell(fixed):
    namespace = {}
    for run in range(2):
        if run == 0 or not fixed:
            exec(compile("def own(x):\n    return x.cos() - 3", __file__, "exec"), namespace)
        compile_(namespace["own"])(X)


def rerun_helper_cell(fixed):
    namespace = {}
    exec("def model(x):\n    return helper(x) + 1", namespace)
    for run in range(2):
        if run == 0 or not fixed:
            exec("def helper(x):\n    return x.tanh()", namespace)
        compile_(namespace["model"])(X)


def late_hook(fixed):
    net = torch.nn.Sequential(torch.nn.Tanh())
    compiled = compile_(lambda x: net(x))
    if not fixed:
        compiled(X), compiled(X)
    net[0].register_forward_pre_hook(lambda module, args: (args[0] * 0,))
    compiled(X)
    assert bool(compiled(X).sum() == 0) == fixed


def data_branch(fixed):
    def branching(x):
        return x + 1 if x.sum() > 0 else x - 1

    compile_((lambda x: torch.where(x.sum() > 0, x + 1, x - 1)) if fixed else branching)(X)


def break_in_loop(fixed):
    def settle(x):
        for _ in range(2):
            x = x / 2
            if not fixed:
                print(end="")
        return x

    compile_(settle)(X)


def alternating(first, second, repair):
    def program(fixed):
        compiled = compile_(lambda a, b: a * (2 if b is None else b))
        for b in (first, second):
            compiled(X, repair(b) if fixed else b)

    return program


SQUARE = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("program", "kind", "advice"),
    [
        (varying_size, "varying_size", "mark_dynamic(tokens, 1)"),
        (size_one, "size_zero_or_one", "mark_unbacked(batch, 0)"),
        (size_branch, "size_branch", "Move the branch out"),
        (size_branch_from_static, "size_branch", "Move the branch out"),
        (pinned_size, "varying_size", "Pad `rows`"),
        (parameter_shape, "parameter_shape", "force_parameter_static_shapes = False"),
        (scalar, "python_scalar", "torch.tensor(alpha)"),
        (number_that_sets_a_size, "python_scalar", "`keep` sets a size"),
        (pinned_number, "python_scalar", "needs `depth` as a constant"),
        (option_of_a_layer, "python_scalar", "needs `dropout.p` as a constant"),
        (swapped_layer, "recompile", "Settle `net[0]` on its final layers"),
        (counter, "counter", "self.register_buffer('seen'"),
        (near_limit, "near_limit", "Fix the causes"),
        (limit, "recompile_limit", "self.register_buffer('seen'"),
        (learning_rate, "python_scalar", "lr=torch.tensor(0.1)"),
        (rerun_own_cell, "redefined", "`own` in a cell of its own"),
        (rerun_helper_cell, "redefined", "`helper` once, in a cell of its own"),
        (late_hook, "ignored_hook", "before the first call"),
        (data_branch, "graph_break", "torch.where"),
        (break_in_loop, "uncompiled", "Move the printing"),
        (alternating(X + 1, X.double(), torch.Tensor.float), "recompile", "b.to(torch.float32)"),
        (alternating(SQUARE, SQUARE.t(), torch.Tensor.contiguous), "recompile", "b.contiguous()"),
        (alternating(X * 1j, (X * 1j).conj(), torch.resolve_conj), "recompile", "resolve_conj"),
        (alternating(X + 1, X, lambda b: b.view_as(b)), "recompile", "b.view_as(b)"),
        (alternating(X + 1, None, lambda b: X + 0 if b is None else b), "recompile", "neutral"),
        (alternating(X + 1, X.clone().requires_grad_(), torch.detach), "recompile", "b.detach()"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_the_fix_removes_the_finding(program, kind, advice):
    with inspector.record() as rec:
        program(fixed=False)
    assert [f for f in rec.findings if f.kind == kind and advice in f.fix], rec.findings
    torch._dynamo.reset()
    with inspector.record() as rec:
        program(fixed=True)
    assert rec.findings == []
    assert {call.outcome for call in rec.calls} <= {"compile", "hit"}


def test_repeats_fold_and_the_costliest_comes_first():
    with inspector.record() as rec:
        data_branch(fixed=False)
        counter(fixed=False, calls=4)
    for compilation in rec.compilations:
        compilation.seconds = 1.0
    worst, rest = rec.findings
    assert "`self.seen` changes on every call (0 → 1 → 2 → 3)" in worst.message
    assert worst.seconds > rest.seconds


def test_a_hook_on_a_second_instance_is_ignored_too():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.act = torch.nn.Tanh()

        def forward(self, x):
            return self.act(x)

    plain, hooked = Net(), Net()
    hooked.act.register_forward_hook(lambda *_: None)
    first, second = compile_(plain), compile_(hooked)
    with inspector.record() as rec:
        first(X), first(X), first(X)
        assert rec.findings == []
        second(X)
    assert [finding.kind for finding in rec.findings] == ["ignored_hook"]


def test_changes_with_one_fix_make_one_finding():
    compiled = compile_(lambda pred, target: pred - target)
    with inspector.record() as rec:
        for size in (4, 6):
            compiled(torch.ones(size), torch.ones(size))
    (finding,) = rec.findings
    assert all(name in finding.message and name in finding.fix for name in ("pred", "target"))


def test_train_and_eval_is_called_needed():
    dropout = torch.nn.Dropout()
    compiled = compile_(lambda x: dropout(x) + 1)
    with inspector.record() as rec:
        compiled(X)
        dropout.eval()
        compiled(X)
    (finding,) = rec.findings
    assert "True to False" in finding.message and "is needed" in finding.fix


def test_one_break_per_site_with_its_kind():
    import zlib

    @torch.compiler.disable
    def excluded(x):
        return x

    def innermost(x):
        return x * x.sum().item()

    def middle(x):
        return innermost(x + 1) + 1

    def outer(x):
        x = middle(x + 1)
        x = excluded(x) + 1
        x = x + zlib.crc32(b"a")
        torch._dynamo.graph_break()
        x = x[: x.argmax().tolist() + 1]
        return x.unique() + 1

    with inspector.record() as rec:
        torch.compile(outer, backend="eager")(X)
    kinds = ["item", "explicit", "untraceable_call", "explicit", "item", "dynamic_shape"]
    assert [site.kind for site in rec.breaks] == kinds
    assert rec.breaks[0].location.code == "return x * x.sum().item()"
    assert "item()" in rec.breaks[0].reason


def test_a_break_inside_the_standard_library_points_at_the_users_line():
    def duplicate(x):
        return copy.deepcopy(x + 1) + 1

    with inspector.record() as rec:
        torch.compile(duplicate, backend="eager")(X)
    assert rec.breaks[0].location.code == "return copy.deepcopy(x + 1) + 1"


def test_a_skipped_decorator_does_not_count_as_an_uncompiled_function():
    def guarded(fn):
        def wrapper(*args):
            try:
                return fn(*args)
            except KeyError:
                return None

        return wrapper

    @guarded
    def noisy(x):
        y = x.sin()
        print(end="")
        return y.cos()

    with inspector.record() as rec:
        torch.compile(noisy, backend="eager")(X)
    assert len(rec.compilations) == 2
    assert [finding.kind for finding in rec.findings] == ["graph_break"]


def test_a_break_in_a_mode_names_the_class():
    class Chatty(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.sin:
                print(end="")
            return func(*args, **(kwargs or {}))

    with inspector.record() as rec, Chatty():
        torch.compile(lambda x: torch.sin(x + 1), backend="eager")(X)
    assert rec.breaks[0].culprit == "Chatty"
    assert rec.compilations[0].modes == ("Chatty",)
