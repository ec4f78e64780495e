"""The parsers of torch's printed texts, each on its own."""

import pytest

from inspector.model import Role, Root
from inspector.torch_trace.events import PHASE, Event
from inspector.torch_trace.parsers import breaks, graphs, guards, names, reasons, stacks

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    ("source", "name", "root", "role"),
    [
        ("L['self']._modules['h']._modules['0'].p", "self.h[0].p", Root.ARGUMENT, Role.OTHER),
        ("L['self']._buffers['mean']", "self.mean", Root.ARGUMENT, Role.BUFFER),
        ("G['__import_a_dot_b'].RATE", "a.b.RATE", Root.GLOBAL, Role.OTHER),
        ("L['args'][1]['x']", "(argument 2)['x']", Root.UNNAMED, Role.OTHER),
        ("L['kwargs']['mask']", "mask", Root.ARGUMENT, Role.OTHER),
        ("___from_numpy(L['a'])", "a", Root.ARGUMENT, Role.ARRAY),
        ("L['___stack0']", "intermediate", Root.INTERMEDIATE, Role.OTHER),
    ],
)
def test_a_source_becomes_the_users_path(source, name, root, role):
    path = names.path_of(source)
    assert (str(path), path.root, path.role) == (name, root, role)


TREE = """
TREE_GUARD_MANAGER:
+- RootGuardManager
| +- GuardManager: source=L['x'], accessed_by=FrameLocalsGuardAccessor(key='x'), type=<class 'torch.Tensor'>
| | +- TENSOR_MATCH: check_tensor(L['x'], Tensor, DispatchKeySet(CUDA, AutogradCUDA), torch.float16, device=1, requires_grad=True, size=[None, 3], stride=[3, 1])  # y = x + 1  # a/m.py:7 in f
| +- GuardManager: source=L['s'], accessed_by=FrameLocalsGuardAccessor(key='s'), type=<class 'str'>
| | +- EQUALS_MATCH: L['s'] == 'a  # b'  # use(s)  # a/m.py:8 in f
+- LAMBDA_GUARD: 2 <= L['x'].size()[0]
"""  # noqa: E501


def test_a_guard_tree():
    tensor, text, size = guards.parse_tree(TREE)
    facts = guards.parse_tensor(tensor.code)
    assert (facts.sizes, facts.dtype, facts.device) == ((None, 3), "float16", "cuda:1")
    assert (tensor.source, tensor.cited.line, tensor.cited.code) == ("L['x']", 7, "y = x + 1")
    assert (guards.expected_value(text), text.value_type) == ("'a  # b'", "str")
    assert (size.source, size.cited) == ("", None)


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("0/0: tensor 'x' size mismatch at index 1. expected 3, actual 4", ("shape", "3", "4")),
        (
            "0/0: tensor 'x' dtype mismatch. expected Float, actual Half",
            ("dtype", "float32", "float16"),
        ),
        ("0/1: len(x) == 2  # for y in x:  # m.py:3 in f", ("container", "2", "something else")),
        ("0/0: x == 'a'", ("value", "'a'", "something else")),
    ],
)
def test_a_recompile_reason(reason, told):
    cause = reasons.parse_reason(reason)
    assert (cause.kind, cause.before, cause.after) == told and cause.name == "x"


def test_a_reason_that_is_not_understood_is_shown_raw():
    cause = reasons.parse_reason("0/0: ___unheard_of(x)")
    assert cause.kind == "other" and "___unheard_of(x)" in str(cause)


def test_a_break_stands_at_the_users_innermost_line():
    site, stack = breaks.parse_break(
        "Graph break in user code at /p/m.py:9\n"
        "Graph Break Reason: Unsupported Tensor.item() call\n  Explanation: It needs data.\n"
        "User code traceback:\n"
        '  File "/p/m.py", line 4, in outer\n    inner(x)\n'
        '  File "/p/m.py", line 9, in inner\n    n = norm(x)\n'
        '  File "/env/site-packages/torch/functional.py", line 70, in norm\n    x.item()\n'
    )
    assert (site.kind, site.location.line, site.location.code) == ("item", 9, "n = norm(x)")
    assert [line for _, line in stack] == [4, 9, 70] and not site.skipped


def test_a_printed_graph():
    stage = graphs.parse_graph(
        "aten",
        "class <lambda>(torch.nn.Module):\n"
        '    def forward(self, arg0_1: "f32[4][1]cpu"):\n'
        "        # File: /p/m.py:2 in f, code: return x + 1\n"
        '        add: "f32[4][1]cpu" = torch.ops.aten.add.Tensor(arg0_1, 1);  arg0_1 = None\n'
        "        return (add,)\n",
    )
    assert [node.kind for node in stage.nodes] == ["input", "op", "output"]
    add = stage.node("add")
    assert (add.op, add.inputs, add.type) == ("aten.add.Tensor", ("arg0_1",), "f32[4]")
    assert (add.location.line, add.arguments) == (2, "1")


def test_arguments_split_only_at_the_outer_commas():
    assert graphs.split_arguments("f(a, b), [1, 2], c,") == ["f(a, b)", "[1, 2]", "c"]


def test_a_frame_after_two_breaks_is_named_after_its_function():
    name = "torch_dynamo_resume_in_torch_dynamo_resume_in_look_at_it_at_3_at_8"
    assert stacks.resumed_name(stacks.plain_function(name), name) == "look_at_it after line 8"


def test_a_phase_brings_its_own_time():
    payload = '{"name": "dynamo", "ts": 1700000000500000.0, "args": {"ph": 1}, "ph": "B"}'
    event = Event.of(PHASE, {"frame_id": 2, "frame_compile_id": 1}, payload, 0.0)
    assert (event.data, event.time, event.compile_id) == (("dynamo", True), 1700000000.5, "2/1")
    with pytest.raises(ValueError, match="not a count"):
        Event.of("dynamo_start", {"frame_id": "x", "frame_compile_id": 1}, "", 0.0)
