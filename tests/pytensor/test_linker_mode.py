"""`inspector.mode()` as a PyTensor mode: results, options, devices and what it leaves behind."""

import gc
import os
import pickle
import sys
import threading
from copy import deepcopy

import numpy as np
import pytensor
import pytensor.link.utils
import pytensor.tensor as pt
import pytest
import torch
from linker_graphs import GRAPH_BREAKS, WORKING, assert_same, build, logistic_gradient
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.link.pytorch.linker import PytorchLinker

import inspector
from inspector.pytensor import functions, modes
from inspector.settings import settings


def eager(**options):
    return inspector.mode(backend="eager", **options)


def creations():
    """Ops that make tensors, some of them from sizes."""
    x = pt.dvector("x")
    size = x.shape[0]
    outputs = [pt.zeros((size, 2)), pt.alloc(x.sum(), size, 3), pt.stack([x[0], x[1]]), x / size]
    return [x], [*outputs, pt.ones((2, 2)) @ x[:2]], [(np.arange(4.0),), (np.arange(6.0),)]


@pytest.mark.slow
@pytest.mark.parametrize("graph", WORKING + GRAPH_BREAKS)
def test_graph_matches_fast_compile_and_links_to_its_nodes(graph):
    ours, calls = build(graph, eager())
    plain, _ = build(graph, "FAST_COMPILE")
    expected = [deepcopy(plain(*args)) for args in calls]
    with inspector.record() as rec:
        for args, wanted in zip(calls, expected, strict=True):
            assert_same(ours(*args), wanted)
    assert [call.function for call in rec.calls] == [graph.__name__] * 3
    assert [call.outcome for call in rec.calls[:2]] == ["compile", "hit"]
    assert bool(rec.breaks) == (graph in GRAPH_BREAKS)
    linked = [
        "rewritten" in compilation.related("dynamo", node.name)
        for compilation in rec.compilations
        for node in compilation.stages["dynamo"].nodes
        if node.kind == "op"
    ]
    assert linked and np.mean(linked) >= 0.95


@pytest.mark.slow
def test_inductor_is_the_default_and_links_reach_its_kernels():
    ours, calls = build(logistic_gradient, inspector.mode())
    plain, _ = build(logistic_gradient, "FAST_COMPILE")
    with inspector.record() as rec:
        results = ours(*calls[0])
    assert_same(results, plain(*calls[0]))
    (compilation,) = rec.compilations
    expected = ["pytensor", "rewritten", "funcified", "dynamo", "aten", "inductor", "kernels"]
    assert list(compilation.stages) == expected
    sigmoid = next(each for each in compilation.stages["pytensor"].nodes if each.op == "Sigmoid")
    assert list(compilation.related("pytensor", sigmoid.name)) == expected


def test_it_is_a_real_mode_whose_options_survive_its_methods():
    mode = eager(dynamic=True).excluding("local_log1p")
    assert isinstance(mode, Mode) and isinstance(mode.linker, PytorchLinker)
    x = pt.dvector("x")
    fn = pytensor.function([x], pt.log(1 + x), mode=mode)
    with inspector.record() as rec:
        fn(np.ones(3)), fn(np.ones(5))
    assert [call.outcome for call in rec.calls] == ["compile", "hit"]
    assert "Log" in [node.op for node in rec.compilations[0].stages["rewritten"].nodes]
    assert fn.maker.linker.accept(fn.maker.fgraph.clone()).options == mode.linker.options


def test_a_callable_backend_is_used():
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    x = pt.dvector("x")
    assert pytensor.function([x], x * 3, mode=inspector.mode(backend=backend))([2.0]) == [6]
    assert len(graphs) == 1


def test_fullgraph_names_the_node_that_breaks():
    fn, calls = build(GRAPH_BREAKS[0], eager(fullgraph=True))
    with pytest.raises(inspector.InspectorError, match=r"(?s)`IfElse`.*fullgraph=False"):
        fn(*calls[0])


def test_a_mask_does_not_break_the_graph():
    x = pt.dvector("x")
    fn = pytensor.function([x], x[x > 0].sum(), mode=eager())
    with inspector.record() as rec:
        assert fn([-1.0, 3.0]) == 3
    assert not rec.breaks


def test_constant_sizes_and_axes_do_not_break_the_graph():
    x = pt.dvector("x")
    output = pt.set_subtensor(pt.alloc(x[0], 5)[1:4], pt.sort(x))
    fn = pytensor.function([x], output, mode=inspector.mode(backend="aot_eager", fullgraph=True))
    assert fn([3.0, 1.0, 2.0]).tolist() == [3, 1, 2, 3, 3]


def test_functions_that_break_at_a_slice_share_no_frames():
    x, n = pt.dvector("x"), pt.lscalar("n")
    with inspector.record() as rec:
        for _ in range(2):
            assert pytensor.function([x, n], pt.exp(x)[:n], mode=eager())(np.zeros(3), 2).size == 2
    first, second = (call.compilations for call in rec.calls)
    assert [call.outcome for call in rec.calls] == ["compile", "compile"]
    assert len(first) == len(second) and not set(first) & set(second)


def test_awkward_names_and_arrays():
    inputs = [pt.dvector(name) for name in ("a", "a_1", "a", "µ", "μ", "class", "9\nlives", None)]
    fn = pytensor.function(inputs, pt.add(*(v * 2**i for i, v in enumerate(inputs))), mode=eager())
    backwards, frozen = np.arange(3.0)[::-1], np.broadcast_to(1.0, 3)
    assert fn(backwards, *[frozen] * 7).tolist() == [256, 255, 254]


def test_constants_in_inner_graphs_constant_outputs_and_no_outputs():
    x = pt.dvector("x")
    inner = OpFromGraph([x], [x * np.array([1.0, 2.0])], inline=False)
    fn = pytensor.function([x], [inner(x), pt.constant(np.arange(2)), x], mode=eager())
    argument = np.ones(2)
    results = fn(argument)
    assert [each.tolist() for each in results] == [[1, 2], [0, 1], [1, 1]]
    assert not np.shares_memory(results[2], argument)
    assert pytensor.function([x], [], mode=eager(), on_unused_input="ignore")(argument) == []


@pytest.mark.slow
def test_functions_can_be_copied_and_pickled():
    fn, calls = build(logistic_gradient, eager())
    for twin in (fn.copy(), pickle.loads(pickle.dumps(fn))):
        assert twin.maker.linker.options.backend == "eager"
        assert_same(twin(*calls[0]), fn(*calls[0]))


def test_nothing_leaks():
    found = {}

    def on_a_fresh_thread():
        mode, x, y = eager(), pt.dvector("x"), pt.dvector("y")
        before = set(vars(pytensor.link.utils))
        fn = pytensor.function([x, y], x[x > 0] + y, mode=mode)
        fn(np.ones(2), np.ones(2))
        with pytest.raises(RuntimeError):
            fn(np.ones(2), np.ones(3))
        with pytest.raises(NotImplementedError):
            pytensor.function([x], pt.owens_t(x, x), mode=mode)
        found["flag"] = torch._dynamo.config.capture_dynamic_output_shape_ops
        found["attributes"] = set(vars(pytensor.link.utils)) - before
        found["functors"] = mode.linker.gen_functors

    # Dynamo's flags belong to a thread, and the stock linker may have set this one's.
    thread = threading.Thread(target=on_a_fresh_thread)
    thread.start()
    thread.join()
    assert found == {"flag": False, "attributes": set(), "functors": []}


@pytest.mark.slow
def test_generated_files_go_with_the_function():
    if getattr(pytensor.config, "generated_src_dir", None):
        pytest.skip("PyTensor keeps generated files itself")
    x = pt.dvector("x")
    fn = pytensor.function([x], x + 1, mode=eager())
    path = functions.source_function(fn).__code__.co_filename
    assert os.path.exists(path)
    del fn
    gc.collect(), gc.collect()
    assert not os.path.exists(path)


@pytest.mark.slow
def test_equal_functions_share_neither_shape_history_nor_the_recompile_limit():
    x, shape = pt.dvector("x"), pt.lvector("shape")
    with inspector.record() as rec:
        for size in range(2, 12):
            # The reshape breaks the graph, so its functor is compiled as a frame.
            fn = pytensor.function([x, shape], pt.exp(x).reshape(shape, ndim=2), mode=eager())
            fn(np.ones(size), [1, size])
    assert {call.outcome for call in rec.calls} == {"compile"}
    assert not any("x.shape" in of for each in rec.compilations for of in each.symbols.values())


@pytest.mark.parametrize("graph", [*WORKING, creations])
def test_everything_lands_on_meta(graph):
    devices = []

    def backend(module, examples):
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        devices.extend(
            each.device.type
            for each in values
            if isinstance(each, torch.Tensor) and each.is_floating_point()
        )
        return module

    ours, calls = build(graph, inspector.mode(device="meta", backend=backend))
    plain, _ = build(graph, "FAST_COMPILE")
    for got, wanted in zip(ours(*calls[0]), plain(*calls[0]), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert set(devices) == {"meta"}
    assert all(not each.get_value().any() for each in ours.get_shared())


def test_meta_with_the_default_backend_and_device(monkeypatch):
    monkeypatch.setattr(settings, "device", "meta")
    fn, calls = build(creations, inspector.mode())
    with inspector.record() as rec:
        assert fn(*calls[0])[1].shape == (4, 3)
    assert "meta" in rec.compilations[0].device


def test_a_branch_on_meta_says_why_it_fails():
    fn, calls = build(GRAPH_BREAKS[0], eager(device="meta"))
    with pytest.raises(inspector.InspectorError, match=r"(?s)`IfElse`.*no values"):
        fn(*calls[0])


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("graph", [*WORKING, *GRAPH_BREAKS, creations])
def test_cuda(graph, backend):
    ours, calls = build(graph, inspector.mode(device="cuda", backend=backend))
    plain, _ = build(graph, "FAST_COMPILE")
    expected = [deepcopy(plain(*args)) for args in calls]
    with inspector.record() as rec:
        for args, wanted in zip(calls, expected, strict=True):
            assert_same(ours(*args), wanted)
    assert "cuda" in rec.compilations[0].device


@pytest.mark.cuda
def test_cuda_with_fallback():
    a = pt.dmatrix("a")
    mode = eager(device="cuda:0", fallback=True)
    fn = pytensor.function([a], pt.owens_t(a * 0, a) * 8 + 1, mode=mode)
    assert np.allclose(fn(np.eye(2)), [[2, 1], [1, 2]])


def test_relink_keeps_shared_variables_and_starts_empty():
    fn, calls = build(WORKING[-1], "PYTORCH")
    twin = modes.relink(fn, device="cpu", backend="eager", dynamic=True)
    with inspector.record() as rec:
        for args in calls:
            twin(*args)
    assert [call.outcome for call in rec.calls] == ["compile", "hit", "hit"]
    assert fn.get_shared()[0].get_value().any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "numba"}, "'torch' or 'jax'"),
        ({"device": "cuda:99"}, "present are: cpu"),
        ({"device": "abacus"}, "present are: cpu"),
        ({"backend": "indcutor"}, "indcutor.*inductor"),
        ({"fallback": "yes"}, "fallback must be True or False"),
        ({"target": "jax", "fullgraph": True}, "not fullgraph"),
        ({"target": "jax", "device": "meta"}, "present are: cpu"),
    ],
)
def test_bad_options_are_refused_at_once(arguments, message):
    with pytest.raises(inspector.InspectorError, match=message):
        inspector.mode(**arguments)


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="devcie"):
        inspector.mode(devcie="cpu")


def test_without_jax_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(inspector.InspectorError, match=r"compile-inspector\[jax\]"):
        inspector.mode("jax")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype"), [("eager", "float32"), ("eager", "float64"), ("inductor", "float64")]
)
def test_mean_squared_error_with_its_gradient(backend, dtype):
    data, weights, target = pt.matrix(dtype=dtype), pt.vector(dtype=dtype), pt.vector(dtype=dtype)
    loss = ((data @ weights - target) ** 2).mean()
    ours, plain = (
        pytensor.function([data, weights, target], [loss, pytensor.grad(loss, weights)], mode=mode)
        for mode in (inspector.mode(backend=backend), "FAST_COMPILE")
    )
    rng = np.random.default_rng(0)
    for rows in (5, 7):
        values = [rng.normal(size=shape).astype(dtype) for shape in ((rows, 3), 3, rows)]
        assert_same(ours(*values), plain(*values), rtol=1e-5 if dtype == "float32" else 1e-9)


def test_equality_is_by_element_wherever_it_stands():
    m, v, k = pt.dmatrix("m"), pt.dvector("v"), pt.lvector("k")
    inner = pytensor.compile.builders.OpFromGraph([v], [pt.eq(v, 1)], inline=False)
    scalars = pytensor.scalar.eq(*(pt.scalar_from_tensor(v[i]) for i in (0, 1)))
    outputs = [pt.eq(m, v), pt.eq(k, v), pt.eq(k, 2), inner(v), pt.tensor_from_scalar(scalars)]
    outputs.append(pytensor.grad(v.max(), v))
    ours, plain = (
        pytensor.function([m, v, k], outputs, mode=mode)
        for mode in (inspector.mode(backend="eager"), "FAST_COMPILE")
    )
    # The last two integers are equal only once they are rounded to float32.
    values = np.eye(3), np.array([1.0, 0.0, 2.0**24]), np.array([1, 2, 2**24 + 1])
    assert_same(ours(*values), plain(*values))


@pytest.mark.slow
def test_a_mask_is_paired_with_an_index_array_as_in_numpy():
    cube, mask, k = pt.tensor3("cube"), pt.matrix("mask", dtype="bool"), pt.lvector("k")
    outputs = [cube[mask, k], cube[mask, k].inc(10)]
    mode = inspector.mode(backend="aot_eager", fullgraph=True)
    fn, values = pytensor.function([cube, mask, k], outputs, mode), np.arange(24.0).reshape(2, 3, 4)
    for chosen, columns in [([1, 5], [3, 0]), ([4], [3, 0]), ([0, 2, 3], [1, 2, 1]), ([0, 2], [1])]:
        flags = np.isin(np.arange(6), chosen).reshape(2, 3)
        raised = values.copy()
        raised[flags, columns] += 10
        read, written = fn(values, flags, columns)
        assert read.tolist() == values[flags, columns].tolist() and (written == raised).all()
    with pytest.raises(IndexError, match="shape mismatch"):
        fn(values, np.ones((2, 3), bool), [3, 0])
