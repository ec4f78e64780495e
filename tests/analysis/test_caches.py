"""`Recording.caches`, held against the compilers' own lists."""

import dataclasses
import gc
import gzip
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import inspector
from inspector.analysis.caches import conditions
from inspector.compat.torch.entries import cache_entries
from inspector.tracing import specialize

pytestmark = pytest.mark.filterwarnings("ignore:.* is specialized again")


def double(x):
    return x * 2


def ids(table):
    return [row.id for row in table.rows]


def column(table, name):
    return {row.id: row.key.get(name) for row in table.rows}


def real_order(function):
    return [entry.id for entry in cache_entries(function.__code__)]


def from_calls_alone(rec):
    """As a file is read that a killed job, or an earlier release, has left."""
    return inspector.Recording(dataclasses.replace(rec._journal, held=[], read_held=None)).caches


def test_order_and_hits_follow_dynamo_after_every_call(tmp_path):
    ran = []

    def counting(module, _):
        name = str(torch._guards.CompileContext.current_compile_id())
        return lambda *args: (ran.append(name), module(*args))[1]

    compiled = torch.compile(double, backend=counting, dynamic=False)
    with inspector.record() as rec:
        for size in random.Random(0).choices(range(2, 7), k=40):
            compiled(torch.ones(size))
            for [table] in (rec.caches, from_calls_alone(rec)):
                assert ids(table) == real_order(double)
                assert [row.hits for row in table.rows] == [ran.count(n) - 1 for n in ids(table)]
                assert (table.limit, table.room) == (8, 8 - len(table.rows))
    [table] = rec.caches
    assert table.differing == ["x.shape"] and all(row.compile_seconds for row in table.rows)
    compiled(torch.ones(9))
    rec.save(tmp_path / "run.inspector")
    assert rec.caches == inspector.load(tmp_path / "run.inspector").caches == [table]


def test_order_is_right_when_one_call_runs_a_frame_three_times():
    def inner(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x

    def outer(a, b):
        return [inner(each) for each in (a, b, a)]

    with inspector.record() as rec:
        torch.compile(outer, backend="eager", dynamic=False)(torch.ones(2), torch.ones(3))
    [table] = [each for each in rec.caches if each.function.endswith("inner")]
    assert ids(table) == real_order(inner) and table.rows[0].key["x.shape"] == "(2)"
    assert [each.order for each in from_calls_alone(rec) if len(each.rows) > 1] == ["newest"]


def test_the_code_after_a_break_has_a_cache_of_its_own():
    def split(x, scale):
        y = x.sin()
        torch._dynamo.graph_break()
        return y * scale

    compiled = torch.compile(split, backend="eager", dynamic=False)
    with inspector.record() as rec:
        for scale in (2, 3, 3):
            compiled(torch.ones(4), scale)
    first, rest = rec.caches
    assert [row.hits for row in first.rows] == [2] and not first.is_resumed
    assert rest.is_resumed and rest.differing == ["scale"]
    assert [(row.key["scale"], row.hits) for row in rest.rows] == [("3", 1), ("2", 0)]


def test_entries_from_before_the_recording_have_rows():
    compiled = torch.compile(double, backend="eager", dynamic=False)
    for size in (2, 3, 4):
        compiled(torch.ones(size))
    with inspector.record() as rec:
        compiled(torch.ones(3))
    [table] = rec.caches
    told = [(r.key["x.shape"], r.hits, r.compile_seconds, bool(r.compilation)) for r in table.rows]
    assert told == [("(3)", 1, None, True), ("(4)", 0, None, False), ("(2)", 0, None, False)]
    assert (table.room, table.unseen) == (5, 0)
    assert from_calls_alone(rec)[0].unseen is None
    [peeked] = inspector.peek(compiled).caches
    assert ids(peeked) == real_order(double) and peeked.rows[0].hits is None


@pytest.mark.slow
def test_an_invalidated_entry_is_last_and_still_takes_room():
    def scaled(x, kind):
        return x * kind.factor

    compiled = torch.compile(scaled, backend="eager")
    kinds = [type("Kind", (), {"factor": 2}) for _ in range(2)]
    with inspector.record() as rec:
        compiled(torch.ones(2), kinds[0]), compiled(torch.ones(2), kinds[1])
        del kinds[1]
        gc.collect()
    [table] = rec.caches
    assert [row.state for row in table.rows] == ["valid", "invalidated"]
    assert ids(table) == real_order(scaled) and table.room == 6
    assert "deallocated" in table.rows[1].reason and table.differing == ["kind"]


def test_a_reset_ends_a_cache():
    compiled = torch.compile(double, backend="eager", dynamic=False)
    with inspector.record() as rec:
        compiled(torch.ones(2)), compiled(torch.ones(3))
        torch._dynamo.reset()
        compiled(torch.ones(4))
    before, after = rec.caches
    assert (before.is_cleared, ids(before)) == (True, ["0/1", "0/0"])
    assert (after.is_cleared, ids(after), after.room) == (False, ["0/0.2"], 7)
    assert list(map(ids, from_calls_alone(rec))) == [ids(before), ids(after)]
    with inspector.record(fresh=True) as rec:
        compiled(torch.ones(5))
    assert [(each.is_cleared, len(each.rows)) for each in rec.caches] == [(False, 1)]


def test_the_room_is_what_dynamo_goes_on_to_allow():
    compiled = torch.compile(double, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=3), inspector.record() as rec:
        rooms = []
        for size in range(2, 7):
            compiled(torch.ones(size))
            rooms.append(rec.caches[0].room)
    assert rooms == [2, 1, 0, 0, 0]
    assert [call.outcome for call in rec.calls][2:] == ["recompile", "eager", "eager"]


def test_a_frame_that_dynamo_gave_up_on_uses_no_entry():
    def sometimes(x):
        assert x.shape[0] != 9
        return x * 2 if x.shape[0] > 1 else x

    compiled = torch.compile(sometimes, backend="eager", dynamic=False, fullgraph=True)
    with inspector.record() as rec:
        compiled(torch.ones(4))
        with pytest.raises(Exception, match=r"(?i)assert|exception"):
            compiled(torch.ones(9))
        compiled(torch.ones(4))
    assert rec.calls[-1].outcome == "hit" and rec.caches[0].is_skipped is False
    torch._dynamo.reset()
    compiled = torch.compile(sometimes, backend="eager", dynamic=False)
    with inspector.record() as rec:
        for size in (4, 1, 4):
            compiled(torch.ones(size))
    is_skipped = rec.calls[-1].outcome == "eager"
    assert rec.caches[0].is_skipped == is_skipped
    assert from_calls_alone(rec)[0].is_skipped is (None if is_skipped else False)


class Block(torch.nn.Module):
    def __init__(self, width, rate):
        super().__init__()
        self.linear, self.rate = torch.nn.Linear(4, width), rate

    def forward(self, x):
        return torch.nn.functional.dropout(self.linear(x), self.rate)


def test_instances_of_a_module_share_a_table_and_differ_by_their_fields():
    blocks = [Block(4, 0.1), Block(4, 0.1), Block(6, 0.1), Block(4, 0.5)]
    with inspector.record() as rec:
        for block in blocks:
            torch.compile(block, backend="eager", dynamic=False)(torch.ones(2, 4))
    [table] = rec.caches
    assert set(table.differing) == {
        "self.linear.weight.shape",
        "self.linear.bias.shape",
        "self.rate",
    }
    assert [row.hits for row in table.rows] == [0, 0, 1] and table.tensors == ["x"]


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
def test_every_recompile_leaves_a_difference_and_no_more():
    def apply(x, y, act, mask, options):
        out = act(x) + y + len(options)
        return out if mask is None else out * mask

    a, b = torch.ones(2, 3), torch.ones(2, 3)
    usual = {"x": a, "y": b, "act": torch.sin, "mask": None, "options": [1]}
    changes = {
        "x.dtype": {"x": a.double()},
        "x.stride": {"x": torch.ones(3, 2).t()},
        "x.requires_grad": {"x": a.clone().requires_grad_()},
        "act": {"act": torch.cos},
        "mask": {"mask": b.clone()},
        "len(options)": {"options": [1, 2]},
        "y": {"y": a},
        "grad mode": torch.no_grad(),
        "modes": Passing(),
    }
    for name, change in changes.items():
        torch._dynamo.reset()
        compiled = torch.compile(apply, backend="eager", dynamic=False)
        with inspector.record() as rec:
            compiled(**usual)
            if isinstance(change, dict):
                compiled(**usual | change)
            else:
                with change:
                    compiled(**usual)
        [table] = rec.caches
        if name in ("y", "modes"):
            assert len(table.differing) == 1, (name, table)
        else:
            assert table.differing == [name], table
        if name == "act":
            assert [row.key["act"] for row in table.rows] == ["cos", "sin"]


def test_symbolic_sizes_show_their_ranges_and_other_conditions():
    def branchy(x):
        return x * 2 if x.shape[0] > 16 and x.shape[0] % 4 == 0 else x + 1

    compiled = torch.compile(branchy, backend="eager", dynamic=True)
    with inspector.record() as rec:
        for size in (5, 32, 1):
            compiled(torch.ones(size, 3))
    [table] = rec.caches
    shapes = {"0/0": "(2–16, ≥ 2)", "0/1": "(≥ 17, ≥ 2)", "0/2": "(1, ≥ 2)"}
    assert column(table, "x.shape") == shapes
    assert column(table, "conditions on sizes")["0/1"] == "(x.shape[0] % 4) == 0"
    assert set(column(table, "x.stride").values()) == {"contiguous"}


def test_a_symbolic_float_keeps_its_condition():
    compiled = torch.compile(
        lambda x, gain: x * gain if gain > 1 else x + gain, backend="aot_eager"
    )
    with inspector.record() as rec:
        for gain in (2.0, 3.0, 0.5):
            compiled(torch.ones(2), gain)
    [table] = rec.caches
    assert set(table.differing) == {"gain", "conditions on sizes"}
    assert "gain" in table.rows[0].key["conditions on sizes"] and table.rows[2].key["gain"] == "2.0"


def test_earlier_entries_that_read_alike_are_told_apart():
    compiled = torch.compile(double, backend="eager")
    with Passing():
        compiled(torch.ones(2))
    compiled(torch.ones(2))
    with inspector.record() as rec:
        compiled(torch.ones(2))
    assert rec.caches[0].differing == ["another guard"]


@pytest.mark.parametrize(
    "text",
    ["print(1)", "L['x'].size()[0] @ 2", "(", "max()", "1e999 > L['n']", "-" * 3000 + "1", "\0"],
)
def test_a_condition_that_is_not_understood_has_no_expression(text):
    assert conditions.parse(text, str) is None


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary_size: int = 50257
    context_length: int = 1024
    number_of_layers: int = 12
    number_of_heads: int = 12
    embedding_width: int = 768
    dropout: float = 0.1


class Settings:
    def __init__(self, dropout):
        self.dropout, self.password, self.step = dropout, f"hunter{dropout}", 0


@pytest.mark.parametrize("make", [lambda rate: Config(dropout=rate), Settings])
def test_jit_tells_configs_apart_by_their_fields(make, tmp_path):
    jitted = inspector.jit(lambda x, config: x * config.dropout, backend="eager")
    configs = [make(rate) for rate in (0.1, 0.2, 0.3)]
    with inspector.record() as rec:
        for config in (*configs, configs[1]):
            jitted(torch.ones(2), config)
    own, [table] = jitted._cache_table(), rec.caches
    assert [row.key["config.dropout"] for row in own.rows] == ["0.1", "0.2", "0.3"]
    told = [(row.key["config.dropout"], row.hits) for row in table.rows]
    assert told == [("0.2", 1), ("0.3", 0), ("0.1", 0)] and table.room == 61
    if make is not Settings:
        assert own.differing == table.differing == ["config.dropout"]
        assert [cause.name for cause in rec.calls[1].causes] == ["config.dropout"]
    rec.save(tmp_path / "run.inspector")
    assert b"hunter" not in gzip.decompress((tmp_path / "run.inspector").read_bytes())
    assert "hunter" not in repr(own)


def test_a_field_that_jit_never_read_is_no_difference_of_one_object():
    jitted, settings = inspector.jit(lambda x, s: x * s.dropout, backend="eager"), Settings(0.5)
    with inspector.record() as rec:
        for size in (2, 3):
            settings.step += 1
            jitted(torch.ones(size), settings)
    assert rec.caches[0].differing == ["x.shape"]


def test_jit_shows_what_it_read_and_what_it_evicted(monkeypatch):
    monkeypatch.setattr(specialize, "CACHE_SIZE", 3)
    shift = 1
    jitted = inspector.jit(lambda x: x + shift, backend="eager")
    with inspector.record() as rec:
        for size, shift in [(2, 1), (3, 1), (3, 5), (4, 5)]:  # noqa: B007
            jitted(torch.ones(size))
    [table] = rec.caches
    told = [(row.key["x.shape"], row.key["shift"], row.state) for row in table.rows]
    assert told[:3] == [("(4)", "5", "valid"), ("(3)", "5", "valid"), ("(3)", "1", "valid")]
    assert told[3] == ("(2)", "1", "evicted") and table.room == 0


def test_each_jax_function_has_a_table():
    pytest.importorskip("jax")
    import pytensor
    import pytensor.tensor as pt

    v = pt.dvector("v")
    first, second = (pytensor.function([v], op(v), mode="JAX") for op in (pt.exp, pt.sin))
    second(np.ones(9))
    with inspector.record() as rec:
        for size in (3, 5, 5, 5):
            first(np.ones(size))
        second(np.ones(2))
    one, other = rec.caches
    assert [(row.key["v.shape"], row.hits) for row in one.rows] == [("(3)", 0), ("(5)", 2)]
    assert (one.differing, one.room, one.unseen, other.unseen) == (["v.shape"], None, 0, 1)


def test_a_log_tells_that_dynamo_gave_up(tmp_path):
    def sometimes(x):
        return x * 2 if x.shape[0] > 1 else x

    handler = torch._logging._internal.LazyTraceHandler(str(tmp_path))
    handler.setFormatter(torch._logging._internal.TorchLogsFormatter(trace=True))
    torch._logging._internal.trace_log.addHandler(handler)
    try:
        compiled = torch.compile(sometimes, backend="eager", dynamic=False)
        with inspector.record() as rec:
            for size in (4, 5, 1):
                compiled(torch.ones(size))
    finally:
        torch._logging._internal.trace_log.removeHandler(handler)
        handler.close()
    [live], [logged] = rec.caches, inspector.load(tmp_path).caches
    assert (logged.is_skipped, logged.order) == (live.is_skipped, "newest")
    assert column(logged, "x.shape") == {"0/1": "(5)", "0/0": "(4)"}


@pytest.mark.slow
def test_logs_and_released_files_have_tables_without_torch(data):
    program = """
import sys
sys.modules["torch"] = None
import inspector
from inspector.views.panels.cache import cache
for path in sys.argv[1:]:
    rec = inspector.load(path)
    tables = rec.caches
    assert cache(rec._journal) and any(len(table.rows) > 1 for table in tables), path
    assert all((row.hits is None) == ("log" in path[-7:]) for t in tables for row in t.rows), path
    assert "2.4" in path or any(name.endswith(".shape") for t in tables for name in t.differing)
"""
    files = [*data.glob("*.log.gz"), data / "version-1.inspector"]
    subprocess.run([sys.executable, "-c", program, *files], check=True)
