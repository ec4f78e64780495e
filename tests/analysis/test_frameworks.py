"""Advice inside training frameworks and whole training steps, followed as it is written."""

import logging
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import inspector

X = torch.ones(2, 4)


def compile_(fn, **options):
    return torch.compile(fn, backend="eager", **options)


def recorded(program, *args):
    torch._dynamo.reset()
    with inspector.record() as rec:
        program(*args)
    return rec


def code_in(fix):
    return re.findall(r"`([^`]+)`", fix)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter = nn.Linear(4, 4)

    def forward(self, hidden):
        return self.adapter(hidden).tanh()


def test_blocks_after_a_frozen_input_keep_their_gradients():
    def train(line):
        torch.manual_seed(0)
        blocks, scope = [Adapted(), Adapted()], {"hidden": X.clone()}
        exec(line, scope)
        hidden = scope["hidden"]
        for block in blocks:
            hidden = compile_(block)(hidden)
        hidden.sum().backward()
        gradients.append(blocks[0].adapter.weight.grad)

    gradients = []
    (finding,) = recorded(train, "").findings
    assert "detach" not in finding.fix
    assert recorded(train, code_in(finding.fix)[0]).findings == []
    torch.testing.assert_close(*gradients)


def test_advice_for_a_module_of_torchs_has_the_callers_names_in_an_order_that_works():
    def serve(lines):
        model, batch = compile_(nn.Sequential(nn.Linear(4, 2))), {}
        for batch["x"] in (torch.ones(2, 4), torch.ones(3, 4), torch.ones(4, 5).t()):
            exec(lines, {"batch": batch, "torch": torch})
            model(batch["x"])

    found = {each.kind: each for each in recorded(serve, "").findings}
    size, layout = found["varying_size"], found["recompile"]
    assert size.location.code == 'model(batch["x"])' and "first and mark" in size.fix
    lines = f"batch['x'] = {code_in(layout.fix)[0]}\n{code_in(size.fix)[0]}"
    assert recorded(serve, lines).findings == []


def test_a_module_inside_an_uncompiled_one_is_not_given_the_outer_argument():
    outer = nn.Sequential(nn.Flatten(0, 1), compile_(nn.Linear(4, 2)))
    with inspector.record() as rec:
        for images in (torch.ones(2, 2, 4), torch.ones(2, 3, 4)):
            outer(images)
    assert "images" not in rec.findings[0].fix


def test_a_value_whose_guard_is_filtered_out_is_named():
    def scale(x):
        return x * layer.gain

    layer = nn.Identity()
    layer.gain = 2
    options = {"guard_filter_fn": lambda guards: ["gain" not in each.name for each in guards]}
    compiled = compile_(scale, options=options)
    (finding,) = recorded(compiled, X).findings
    assert "such as `layer.gain`." in finding.message and finding.location.code.endswith(".gain")
    layer.gain = 3
    assert compiled(X).max() == 2
    keeping = {"guard_filter_fn": lambda guards: [True] * len(guards)}
    assert recorded(compile_(scale, options=keeping), X).findings == []


def double(rows):
    return rows * 2


def vary(fn, line=""):
    for count in (4, 5, 1, 6):
        exec(line, scope := {"rows": torch.ones(count, 3), "torch": torch})
        fn(scope["rows"])


def test_two_marks_for_one_size_become_one_recipe():
    found = recorded(vary, compile_(double)).findings
    assert len(found) == 2 and all("instead. Some graphs fail" in each.fix for each in found)
    assert len(recorded(vary, compile_(double), code_in(found[0].fix)[1]).compilations) == 1


@pytest.mark.parametrize("wrap", [lambda: double, lambda: Rows()])
def test_a_shapes_spec_is_written_from_the_calls(wrap):
    names = vars(pytest.importorskip("torch.fx.experimental.dynamic_spec"))
    fixes = (each.fix for each in recorded(vary, compile_(wrap())).findings)
    (option,) = (code for fix in fixes for code in code_in(fix) if "ParamsSpec" in code)
    assert "[ShapeVar(), None]" in option
    rec = recorded(vary, compile_(wrap(), **eval(f"dict({option})", dict(names))))
    assert [each.outcome for each in rec.calls] == ["compile", "hit", "hit", "hit"]


class Rows(nn.Module):
    def forward(self, rows):
        return rows * 2


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_a_whole_training_step_gets_one_recipe():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))

    def loss_of(x):
        return model(x).sum()

    def whole(x, forward=loss_of, update=optimizer.step):
        optimizer.zero_grad()
        forward(x).backward()
        update()
        scheduler.step()

    breaks = [f for f in recorded(compile_(whole), X).findings if f.kind == "graph_break"]
    assert len(breaks) > 1 and len({each.fix for each in breaks}) == 1
    assert breaks[0].fix.startswith("Compile only the forward pass")
    pieces = compile_(loss_of), compile_(optimizer.step)
    assert recorded(lambda: [whole(X, *pieces) for _ in range(3)]).findings == []


@pytest.mark.parametrize("calls", [3, 5])
def test_no_higher_limit_is_advised_for_a_counter(calls):
    class Ticker:
        ticks = 0

    def step(x):
        return x * len(str(ticker.ticks))

    ticker, compiled = Ticker(), compile_(step, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=4), inspector.record() as rec:
        for ticker.ticks in range(calls + 1):
            compiled(X)
    fixes = [each.fix for each in rec.findings if "limit" in each.kind]
    assert fixes and not any("recompile_limit" in fix for fix in fixes)


@pytest.mark.slow
@pytest.mark.portable
def test_a_metrics_own_count_is_told_at_the_users_line():
    metric = pytest.importorskip("torchmetrics").MeanSquaredError()

    def predict(x, updates):
        if updates:
            metric.update(x, x)
        return x * 2

    def run(updates):
        compiled = compile_(predict)
        for _ in range(4):
            metric.update(compiled(X, updates), X)

    with torch._dynamo.config.patch(recompile_limit=3):
        (finding,) = recorded(run, True).findings
        assert recorded(run, False).findings == []
    assert finding.location.code == "metric.update(x, x)"
    assert "update the metric outside" in finding.fix and "recompile_limit" not in finding.fix


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("logs", [True, False])
def test_lightnings_own_code_is_left_out_of_the_graph(logs):
    lightning = pytest.importorskip("lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)

        def training_step(self, batch, batch_idx):
            loss = self.net(batch).square().mean()
            if logs:
                self.log("loss", loss)
                return loss * 2
            return loss * self.global_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(module):
        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(off, False))
        try:
            trainer.fit(module, torch.utils.data.DataLoader(X.repeat(2, 1)))
        except torch._dynamo.exc.InternalTorchDynamoError:
            assert logs

    own = [f for f in recorded(fit, compile_(Regressor())).findings if "self.net" in f.fix]
    assert own and own[0].location.file == __file__ and "_trainer" not in own[0].fix
    assert own[0].kind != "error" or "crashed on the code of `lightning`" in own[0].message
    module = Regressor()
    module.net = compile_(module.net)
    assert recorded(fit, module).findings == []


@pytest.mark.slow
@pytest.mark.portable
def test_fsdp2_is_compiled_between_its_hooks():
    def train(is_whole):
        model = nn.Sequential(Adapted(), Adapted())
        for block in model:
            fully_shard(block)
            if not is_whole:
                block.forward = compile_(block.forward)
        fully_shard(model)
        for _ in range(2):
            (compile_(model) if is_whole else model)(X.clone().requires_grad_()).sum().backward()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        whole = recorded(train, True)
        # Newer torch leaves the hooks out without logging a break.
        own = [each.location.file for each in whole.findings if "FSDP2" in each.fix]
        assert set(own) == ({__file__} if whole.breaks else set())
        assert recorded(train, False).findings == []
    finally:
        dist.destroy_process_group()
