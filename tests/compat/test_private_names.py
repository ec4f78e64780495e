"""Private upstream names: they live in `compat`, they exist, and losing one costs one feature."""

import ast
import importlib
import pkgutil
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from torch._inductor.codecache import FxGraphCache
from torch.utils.flop_counter import FlopCounterMode
from workload import record_every_hook

import inspector
import inspector.compat
from inspector.compat.torch import caches, configs, hits
from inspector.doctor import machine
from inspector.doctor.report import Report
from inspector.observe import hub
from inspector.observe.upstream import MissingUpstream, Private
from inspector.rerun.capture import Capture
from inspector.tuning.settings import Eager, Setting

pytestmark = pytest.mark.slow

for module in pkgutil.walk_packages(inspector.compat.__path__, "inspector.compat."):
    importlib.import_module(module.name)

PACKAGE = Path(inspector.__file__).parent
X = torch.ones(4)
# These belong to Python itself.
STANDARD = {"_getframe", "_replace", "_exit", "_fields", "_Hash", "_run_module_as_main"}


def private_uses(source, ours=frozenset()):
    """The lines that reach for an underscored attribute or module, or declare a `Private`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import() | ast.ImportFrom():
                home = getattr(node, "module", None) or node.names[0].name
                names = " ".join([home, *(each.name for each in node.names)])
                is_upstream = home.split(".")[0] in ("torch", "pytensor", "jax", "jaxlib")
                if is_upstream and re.search(r"\b_(?!_)|experimental", names):
                    yield node.lineno
            case ast.Call(func=ast.Name("Private")):
                yield node.lineno
            case (
                ast.Attribute(attr=name)
                | ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_])
                | ast.Subscript(ast.Attribute(attr="f_locals"), ast.Constant(name))
            ):
                is_local = isinstance(node, ast.Subscript)
                if is_local or (re.match(r"_(?!_)", name) and name not in STANDARD | ours):
                    yield node.lineno


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.ClassDef):
            targets = (
                t for s in node.body for t in getattr(s, "targets", [getattr(s, "target", 0)])
            )
            yield from (each.id for each in targets if isinstance(each, ast.Name))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (getattr(node.value, "id", "") in ("self", "cls"))


@pytest.mark.portable
@pytest.mark.parametrize(
    "line",
    [
        "torch._C.DisableTorchFunction()",
        "op._schema",
        "getattr(module, '_orig_mod', None)",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "from jax._src import core",
        "Private('torch', 'x')",
        "frame.f_locals['cache_entry']",
    ],
)
def test_the_search_finds_each_way_to_a_private_name(line):
    assert list(private_uses(line))


@pytest.mark.portable
def test_no_private_upstream_name_outside_compat():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    ours = frozenset(name for source in sources.values() for name in defined_names(source))
    found = [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path, source in sources.items()
        if not path.is_relative_to(PACKAGE / "compat")
        for line in private_uses(source, ours)
    ]
    assert len(sources) > 100 and not found


def test_each_private_name_is_declared_once_and_exists():
    pytest.importorskip("jax")
    names = [str(name) for name in Private.declared]
    assert sorted(names) == sorted(set(names))
    assert [str(name) for name in Private.declared if not (name.optional or name.exists())] == []


def record_torch():
    rec = record_every_hook()
    remaining = iter(["compile", "hit", "recompile", "recompile"])
    assert all(call.outcome in remaining for call in rec.calls), list(rec.calls)
    assert all(call.causes for call in rec.calls if call.outcome == "recompile")
    return rec


def record_earlier_entry_and_limit():
    compiled = torch.compile(lambda x, word: x + len(word), backend="eager")
    compiled(X, "a")
    with torch._dynamo.config.patch(recompile_limit=2), inspector.record() as rec:
        sums = [compiled(X, word).sum().item() for word in ("a", "bb", "ccc", "dddd")]
    assert sums == [8, 12, 16, 20]
    return rec


def record_second_run():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(X), compiled(X[:3])
    with inspector.record() as rec:
        assert compiled(X).sum() + compiled(X[:2]).sum() == 12
    return rec


def record_skip_and_overlap():
    def write(a, b):
        return a.add_(1) + b.add_(1)

    compiled, base = torch.compile(write, backend="aot_eager", dynamic=True), torch.zeros(20)
    with inspector.record() as rec:
        compiled(base[2:7], base[4:9])
        compiled(base[2:7], base[10:15])
        with FlopCounterMode(display=False):
            assert torch.compile(lambda x: x + 1, backend="eager")(X).sum() == 8
    return rec


def record_without_the_callback():
    with mock.patch.object(hits, "has_free_callback", return_value=False):
        return record_earlier_entry_and_limit()


def record_inductor():
    with torch._inductor.config.patch(force_disable_caches=True), inspector.record() as rec:
        assert torch.compile(lambda x: x + 1)(X).sum() == 8
    return rec


def record_each_pass():
    settings = torch._inductor.config.patch(force_disable_caches=True)
    with settings, inspector.record(passes=True) as rec:
        assert torch.compile(lambda x: x.view(2, 2))(X).sum() == 4
    return rec


def record_disk_cache_miss():
    with (
        TemporaryDirectory() as folder,
        mock.patch.object(FxGraphCache, "_get_tmp_dir", lambda: folder),
        inspector.record() as rec,
    ):
        torch.compile(lambda x: x.view(2, 2))(X)
    return rec


class Fixed(torch.nn.Module):
    def forward(self, x):
        return x.reshape(2, 2)


def record_export():
    with inspector.record() as rec:
        sizes = {"x": {0: torch.export.Dim.AUTO}}
        assert torch.export.export(Fixed(), (X,), dynamic_shapes=sizes).module()(X).sum() == 4
    return rec


def bisect():
    def flip(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.target = torch.ops.aten.sub.Tensor

    with torch._inductor.config.patch(post_grad_custom_post_pass=flip):
        return inspector.check(lambda x: x + 1, X).notes


def record_pytensor(mode="PYTORCH"):
    matrices = pt.tensor3("matrices")
    with inspector.record() as rec, torch.compiler.set_stance("force_eager"):
        fn = pytensor.function([matrices], pt.linalg.det(matrices), mode=mode)
        assert np.allclose(fn(np.eye(2)[None]), 1)
    return rec


def record_jax():
    pytest.importorskip("jax")
    return record_pytensor("JAX")


def record_numba():
    vector = pt.vector("vector")
    with inspector.record() as rec:
        assert pytensor.function([vector], -vector, mode="NUMBA")([1.0]) == -1
    return rec


def trace():
    weight = torch.ones(4)
    step = torch.func.grad(lambda x: (x * weight).sin().sum())
    return inspector.trace(lambda x: x.add_(step(x)), X, decompose=True, functionalize=True)


def jit():
    def fn(x):
        with torch.no_grad():
            y = x * 2
        count = y.sum().int().item()
        torch._check(count > 0)
        return y.new_ones(count)

    return inspector.jit(fn, backend="eager")(X), inspector.jit(Twice.apply, backend="eager")(X)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def check():
    total = torch.zeros(4)
    return inspector.check(torch.compile(lambda x: total.add_(x) + 1, backend="eager"), X)


def work_around():
    def precise(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    x = torch.linspace(0, 1, 16).view(4, 4).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        return inspector.check(torch.compile(precise, backend="aot_eager"), x)


def record_check():
    with inspector.record(check=True) as rec:
        torch.compile(lambda x: x + 1, backend="eager")(X.clone().requires_grad_()).sum().backward()
    return rec


def check_on_one_of_two_ranks():
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    job = torch.distributed
    job.init_process_group("fake", store=job.HashStore(), rank=0, world_size=2)
    try:
        return inspector.check(torch.compile(lambda x: x + 1, backend="eager"), X)
    finally:
        job.destroy_process_group()


def profile():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(X)
    return inspector.profile(compiled, X)


def tune():
    """The search takes a missing name for a trial's failure, and says so in its row."""
    with mock.patch.object(Setting, "known", {("compile", False): Eager}):
        return inspector.tune(torch.compile(lambda x: x + 1, backend="eager"), X).tunings


def doctor():
    return list(machine.cxx(Report(device="cpu")))


def fresh():
    with inspector.record(fresh=True) as rec:
        torch.compile(lambda x: x + 1, backend="eager")(X)
    return rec


def capture_for_a_proof():
    with configs.restored(), inspector.record(), (capture := Capture()).watching():
        torch.compile(lambda x: x + 1, backend="eager")(X.clone().requires_grad_())
    with tempfile.TemporaryDirectory() as folder, caches.with_cold_binaries(folder):
        return capture.refused


def record_profile():
    with inspector.record(profile=True) as rec:
        assert torch.compile(lambda x: x + 1)(X).sum() == 8
    return rec


def predict():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(X)
    recurrent = torch.compile(torch.nn.GRU(4, 4), backend="eager")
    return inspector.would_recompile(compiled, X), inspector.would_recompile(recurrent, X)


def budget():
    kept = torch.compile(torch.sin, backend="eager")
    kept(X)
    with caches.breaks_set_aside():
        kept(X)


def functional_op():
    inspector.schema("f(Tensor(a!) x) -> ()"), inspector.schema(torch.ops.aten.add_)
    with torch.library._scoped_library("private_names", "FRAGMENT") as library:
        library.define("bump(Tensor(a!) x) -> ()")
        library.impl("bump", lambda x: (x.add_(1), None)[1], "CompositeExplicitAutograd")
        inspector.register_functional_op(library, "bumped", torch.ops.private_names.bump)
        torch.func.functionalize(lambda x: torch.ops.private_names.bump(x))(X.clone())


def compare_in_pytensor():
    left, right, stack = pt.vector(), pt.vector(), pt.tensor3()
    fn = pytensor.function(
        [left, right, stack],
        [pt.eq(left, right), pt.linalg.cholesky(stack)],
        mode=inspector.mode(),
    )
    return inspector.peek(fn)


RECORDINGS = [record_torch, record_earlier_entry_and_limit, record_inductor]
RECORDINGS += [
    record_skip_and_overlap,
    record_second_run,
    record_without_the_callback,
    record_profile,
    record_pytensor,
    record_jax,
    record_numba,
    record_disk_cache_miss,
    record_export,
    record_each_pass,
    record_check,
]
TOOLS = [doctor, trace, jit, check, predict, functional_op, compare_in_pytensor, profile]
TOOLS += [fresh, budget, capture_for_a_proof, bisect, work_around, tune]
TOOLS += [check_on_one_of_two_ranks]


@pytest.fixture(scope="module")
def first_user():
    """For each name, the first of the programs above that needs it."""
    users, get = {}, Private.get
    for program in RECORDINGS + TOOLS:

        def noting(name, program=program):
            users.setdefault(name, program)
            return get(name)

        with pytest.MonkeyPatch.context() as patch, suppress(pytest.skip.Exception):
            # The tests find the disk cache warm, and a miss asks for other names than a hit.
            torch._dynamo.reset()
            program()
            torch._dynamo.reset()
            patch.setattr(Private, "get", noting)
            program()
    return users


@pytest.mark.parametrize("name", [each for each in Private.declared if not each.optional], ids=str)
@pytest.mark.portable
def test_a_missing_private_name_costs_only_its_feature(name, first_user, monkeypatch):
    """The compilers need these names themselves, so they are hidden from us alone."""
    if name.module.startswith("jax"):
        pytest.importorskip("jax")
    if str(name).endswith("_debug_get_cache_entry_list") and torch.__version__ < "2.13":
        pytest.skip("older releases, which all have this name, offer no other way to the entries")
    asked = []

    def missing():
        asked.append(name)
        raise MissingUpstream(f"the installed version has no {name}")

    program = first_user[name]
    torch._dynamo.reset()
    monkeypatch.setattr(hub, "strict", False)
    monkeypatch.setattr(name, "get", missing)
    if program in RECORDINGS:
        # The user's program goes on, and the recording says what it could not see.
        rec = program()
        assert str(rec) and all(each.stages is not None for each in rec.compilations)
        told = " ".join(rec.notes)
    else:
        try:
            told = repr(program())
        except inspector.InspectorError as error:
            told = str(error)
    assert asked and str(name) in told
