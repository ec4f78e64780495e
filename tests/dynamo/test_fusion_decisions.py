"""`Kernel.unfused`, from the real scheduler."""

import logging
import re
from contextlib import nullcontext
from unittest import mock

import fusion_programs as programs
import pytest
import torch
from fusion_programs import boundaries, kernels, record, record_triton
from torch._inductor import codecache, scheduler
from torch._inductor.choices import InductorChoices
from torch._inductor.graph import GraphLowering

import inspector
from inspector.model import Buffer, Loop, Unfused, UnfusedKind
from inspector.torch_trace.buckets import Whole

#: The bytes of `x`.
X = 64 * 32 * 4


def told(rec):
    return [(each.kind, each.bytes) for each in boundaries(rec)]


@pytest.mark.parametrize("run", [record, record_triton], ids=["cpp", "triton"])
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (programs.convolution, [("library", 2 * X)]),
        # Where the first's result is returned, only reading it back is the boundary's cost.
        (programs.smaller, [("sizes", 10 * 32 * 4)]),
        (programs.flipped, [("library", 2 * X), ("order", X)]),
        (programs.gathered, [("library", 2 * X), ("indirect", 32 * 32 * 4)]),
        (programs.mutation, [("mutation", 0)]),
        (programs.unrelated, [("no_shared_data", 0)]),
        (programs.concatenation, [("library", 2 * X), ("concatenation", X)]),
        (programs.chain, []),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_each_boundary_has_its_reason_and_its_bytes(run, program, expected):
    assert told(run(program)) == expected


def test_both_kernels_have_the_record_and_it_survives_saving(tmp_path):
    record(programs.matmul).save(tmp_path / "saved.inspector")
    before, matmul, after = kernels(inspector.load(tmp_path / "saved.inspector"))
    passed = (Buffer("buf0", "f32[64, 32]", X, X),)
    reason = "Scheduler.unfusable_node"
    assert before.kernel.unfused == (Unfused(matmul.name, "library", reason, passed, True),)
    assert matmul.kernel.unfused[0] == Unfused(before.name, "library", reason, passed, False)
    assert [each.other for each in matmul.kernel.unfused] == [before.name, after.name]
    ops = ("sin", "add", "relu")
    assert before.kernel.loops == (Loop(ops, ops, (64 * 32,)),)


def test_a_step_in_between_is_named():
    rec = record(programs.between)
    (blocked,) = (each for each in boundaries(rec) if each.kind == "between")
    assert blocked.reason == "intermediate nodes between node1 & node2"
    assert [*blocked.between, blocked.other] == [node.name for node in kernels(rec)[1:]]


def test_loops_that_share_a_cpp_function_are_not_taken_for_fused():
    (kernel,) = kernels(record(programs.reduction))
    loops = [(each.ops, each.reduced) for each in kernel.kernel.loops]
    assert loops == [(("sum",), (64,)), (("sum",), (32,)), (("sub",), ())]
    found = [(e.other, e.loop, e.other_loop, e.kind, e.bytes) for e in kernel.kernel.unfused]
    assert found == [(kernel.name, 0, 1, "reduction", 256), (kernel.name, 1, 2, "reduction", 8)]


def test_a_shared_outer_loop_is_told_from_a_whole_fusion():
    (inner,) = boundaries(record(programs.softmax))
    assert (inner.kind, inner.loop, inner.other_loop) == ("inner_loops", 0, 0)
    # The exponentials stay in a buffer of one row. The maxima and the sums do not.
    assert [each.type for each in inner.buffers] == ["f32[64, 1]"] * 2


def test_an_outer_loop_that_the_backend_gives_up_counts_as_separate_loops():
    rec = record(programs.softmax, inputs=(torch.ones(2, 1000), None))
    assert len(kernels(rec)[0].kernel.loops) == 3
    assert {each.kind for each in boundaries(rec)} == {"outer_loop_dropped"}


def test_the_reason_is_for_the_final_kernels_and_not_from_an_earlier_round():
    handler, log = logging.Handler(), scheduler.fusion_log
    said = []
    handler.emit = lambda entry: said.append(entry.getMessage())
    level = log.level
    try:
        log.setLevel(logging.DEBUG)
        with mock.patch.multiple(log, handlers=[handler], propagate=False):
            (boundary,) = boundaries(record(programs.chain, max_fusion_size=2))
    finally:
        log.setLevel(level)
    assert "cannot fuse op0 with op2: intermediate nodes between node1 & node2" in said
    last = [each for each in said if each.startswith("cannot fuse")][-1]
    assert (boundary.kind, boundary.reason) == ("too_large", last.partition(": ")[2])


def test_an_unknown_reason_is_shown_in_torchs_words():
    def refuse(_, first, second, score):
        scheduler.WhyNoFuse(first, second)("the moon is %d%% full", 50)
        return False

    with mock.patch.object(InductorChoices, "can_fuse", staticmethod(refuse)):
        found = boundaries(record(programs.chain))
    assert {(each.kind, each.explanation) for each in found} == {
        ("other", "Inductor says: the moon is 50% full")
    }


def test_a_silent_refusal_takes_no_other_pairs_words():
    def refuse(_, first, second, score):
        if second.get_name() == "op1":
            scheduler.WhyNoFuse(first, second)("exceeds max fusion")
        return False

    with mock.patch.object(InductorChoices, "can_fuse", staticmethod(refuse)):
        found = boundaries(record(programs.chain))
    assert [each.reason for each in found] == ["exceeds max fusion", *["Scheduler.can_fuse"] * 2]


def test_a_pair_that_was_never_compared_or_not_worth_it_says_so():
    found = boundaries(record(programs.chain, max_fusion_buffer_group_pairwise_attempts=0))
    assert {(each.kind, each.reason) for each in found} == {("not_tried", "")}
    no_gain = scheduler.FusionResult.fuse(False)
    with mock.patch.object(scheduler.Scheduler, "speedup_by_fusion", lambda *_: no_gain):
        found = boundaries(record(programs.chain))
    assert [each.kind for each in found] == ["no_gain", "between", "no_gain"]


@pytest.mark.slow
def test_symbolic_sizes_count_as_they_were_and_sizes_from_data_are_unknown():
    first, _ = boundaries(record(programs.matmul, dynamic=True))
    assert first.bytes == 2 * X and re.fullmatch(r"f32\[s\d+, s\d+\]", first.buffers[0].type)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        rec = record(lambda x, w: x.nonzero().float().sin() @ w[:2])
    assert told(rec) == [("library", None)] * 2


def test_the_backward_pass_has_its_own():
    rec = record(programs.matmul, inputs=(torch.ones(64, 32).requires_grad_(), torch.ones(32, 32)))
    names = {node.name for node in kernels(rec, "backward_kernels")}
    found = boundaries(rec, "backward_kernels")
    assert len(found) == 2 and {each.other for each in found} < names


def test_kernels_inside_a_branch_claim_nothing():
    def branching(x, w):
        return torch.cond(x.sum() > 0, lambda y: y.sin() @ w, torch.cos, (x.exp(),)).tanh()

    inside = [node for node in kernels(record(branching)) if node.kernel.within]
    assert len(inside) == 3
    assert not any(node.kernel.loops or node.kernel.unfused or node.statements for node in inside)


def test_ddps_buckets_keep_their_links():
    stages = record(programs.between).compilations[0].stages
    joined = Whole.joined([dict(stages), dict(stages)])
    first, matmul, last = [node for node in joined["kernels"].nodes if node.kernel][3:]
    (blocked,) = (each for each in first.kernel.unfused if each.between)
    assert (blocked.other, blocked.between) == (last.name, (matmul.name,))
    assert first.kernel.loops[0].nodes == ("sin@2", "exp@2")
    lines = joined["kernels"].text.split("\n")
    assert any("sin(" in lines[number - 1] for number in first.statements["sin@2"])
    assert min(first.statements["sin@2"]) > first.spans[0][0]


def test_without_passes_nothing_is_kept():
    rec = record(programs.matmul, passes=False)
    assert {(node.kernel.loops, node.kernel.unfused) for node in kernels(rec)} == {((), ())}


@pytest.mark.slow
def test_watching_changes_no_code_key_guard_or_result_and_prints_nothing(capfd):
    def program(x, w):
        return programs.mixed(programs.flipped(x, w)[1].softmax(-1), w)

    def observed(**options):
        torch._dynamo.reset()
        seen, codegen, key = [], GraphLowering.codegen, codecache.compiled_fx_graph_hash

        def noting_code(graph):
            code = codegen(graph)
            seen.append(re.sub(r"# AOT ID.*", "", code[0].value))
            seen.append([str(each.expr) for each in graph.sizevars.shape_env.guards])
            return code

        def noting_key(*args, **kwargs):
            seen.append((found := key(*args, **kwargs))[0])
            return found

        with (
            mock.patch.object(GraphLowering, "codegen", noting_code),
            mock.patch.object(codecache, "compiled_fx_graph_hash", noting_key),
            programs.empty_graph_cache(),
            inspector.record(**options) if options else nullcontext() as rec,
        ):
            results = torch.compile(program, dynamic=True)(*inputs)
        return rec, seen, [each.float().tolist() for each in results]

    inputs = torch.linspace(0, 1, 20 * 12).view(20, 12), torch.eye(12)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        _, *plain = observed()
        capfd.readouterr()
        rec, *watched = observed(passes=True)
    assert capfd.readouterr() == ("", "")
    assert len(plain[0]) == 3 and repr(watched) == repr(plain)
    assert boundaries(rec) and any(node.statements for node in kernels(rec))


def test_every_kind_has_plain_words():
    explanations = {Unfused("other", kind).explanation for kind in UnfusedKind}
    assert len(explanations) == len(UnfusedKind)
