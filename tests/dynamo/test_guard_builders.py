"""Every guard that the installed torch can build is told in words, or knowingly passed over."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import inspect
import itertools
import re
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder
from torch.autograd import forward_ad
from torch.nn.utils.parametrizations import weight_norm

import inspector
from inspector.torch_trace.parsers.guard_forms import form_of
from inspector.torch_trace.parsers.names import user_name

X = torch.ones(4)
OPAQUE = re.compile(r"\b[LG]\[|___|__import__|_spec_\d|\b_modules\b|dict\.keys")
BUILDERS = {name for name in vars(GuardBuilder) if re.fullmatch("[A-Z][A-Z_]+", name)}


class Scaled(torch.Tensor):
    """A wrapper subclass, with one inner tensor and one piece of metadata."""

    @staticmethod
    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(tensors, scale, size, stride):
        return Scaled(tensors["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        plain = [each.inner if isinstance(each, Scaled) else each for each in args]
        return Scaled(func(*plain, **(kwargs or {})), args[0].scale)

    def __repr__(self):
        return "Scaled"


class Count(int):
    pass


class Field(enum.Enum):
    TEXT, AUDIO = 1, 2


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Other(Plain):
    def scale(self):
        return 2


KEY = Plain()
LEVEL = contextvars.ContextVar("level", default=1)


def args(fn, *values, **options):
    """Calls `fn(X, value)` for each value."""

    def run():
        compiled = torch.compile(fn, **({"backend": "eager"} | options))
        for value in values:
            compiled(X, value() if isinstance(value, Made) else value)

    return run


@dataclasses.dataclass
class Made:
    """A value that is made afresh for each run."""

    make: object

    def __call__(self):
        return self.make()


def under(context):
    def run():
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        compiled(X)
        with context():
            compiled(X)

    return run


def dtensors():
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        spread = [DTensor.from_local(X, mesh, [each]) for each in (Replicate(), Shard(0))]
        args(lambda x, v: v + 1, *spread)()
    finally:
        dist.destroy_process_group()


def overlapping():
    def bump(left, right):
        left.add_(1)
        return left + right

    compiled, buffer = torch.compile(bump, backend="aot_eager", dynamic=True), torch.ones(20)
    compiled(buffer[2:7], buffer[4:9])
    compiled(buffer[2:7], buffer[10:15])


def transforms():
    compiled = torch.compile(lambda x: torch.func.grad(lambda t: t.sin().sum())(x), backend="eager")
    compiled(X)
    torch.func.vmap(lambda _: compiled(X))(X)


def dual_level():
    def fn(x):
        return x + 1 if forward_ad.unpack_dual(x).tangent is None else x

    def enters(x):
        with forward_ad.dual_level():
            return fn(x)

    compiled = torch.compile(enters, backend="eager")
    compiled(X)
    with forward_ad.dual_level(), contextlib.suppress(RuntimeError):
        compiled(X)


def saved_hooks():
    hooks = [torch.fx.symbolic_trace(lambda t: t.clone()) for _ in range(2)]
    return torch.autograd.graph.saved_tensors_hooks(*hooks)


def jagged(lengths, dtype=torch.float32):
    return torch.nested.nested_tensor(
        [torch.ones(n, 2, dtype=dtype) for n in lengths], layout=torch.jagged
    )


def dead_reference():
    held = torch.ones(4)
    reference = weakref.ref(held)
    compiled = torch.compile(lambda x, v: x + 1 if v() is None else x + v(), backend="eager")
    compiled(X, reference)
    del held
    compiled(X, reference)


def context_variable():
    compiled = torch.compile(lambda x: x * LEVEL.get(), backend="eager")
    compiled(X)
    contextvars.copy_context().run(lambda: (LEVEL.set(2), compiled(X)))


def keyed(x, v):
    return x + sum(number * (at + 1) for at, number in enumerate(v.values()))


def ordered(*keys):
    return collections.OrderedDict.fromkeys(keys, 1)


def moved():
    mapping = ordered("a", "b")
    mapping.move_to_end("a")
    return mapping


def hooked():
    layer = torch.nn.Tanh()
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        compiled = torch.compile(lambda x, v: v(x), backend="eager")
        compiled(X, layer)
        layer.register_forward_hook(lambda *_: None)
        compiled(X, layer)


def default_device():
    compiled = torch.compile(lambda: torch.ones(2) + 1, backend="eager")
    for device in ("cpu", "meta"):
        with torch.device(device):
            compiled()


class Quiet(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def adam_state():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    adam = torch.optim.Adam([weight])
    step = torch.compile(lambda: adam.step(), backend="eager")
    step()
    adam.state[weight]["exp_avg"] = torch.zeros(4)[::2]
    step()


def keys_of(tensor):
    return torch._C._dispatch_keys(tensor)


# For each program: a builder that it reaches, with those that this one hands on to, and its cause.
PROGRAMS = {
    "tensor": ("TENSOR_MATCH", args(lambda x, v: v + 1, X + 1, X.double()), "dtype of v went from float32 to float64"),
    "type": ("TYPE_MATCH", args(lambda x, v: x + v.n, Plain(n=1), Other(n=1)), "type of v went from Plain to Other"),
    "attribute": ("HASATTR", args(lambda x, v: x + hasattr(v, "n"), Plain(), Plain(n=1)), "not having 'n' to having 'n'"),
    "shadowed": ("NOT_PRESENT_IN_GENERIC_DICT CLOSURE_MATCH", args(lambda x, v: x * v.scale(), Other(), Other(scale=lambda: 3)), "v.scale went from"),
    "has key": ("DICT_CONTAINS", args(lambda x, v: x + ("k" in v), {"k": 1}, {"j": 1}), "having 'k' to not having 'k'"),
    "lacks key": ("DICT_NOT_CONTAINS", args(lambda x, v: x + ("k" in v), {"j": 1}, {"k": 1}), "not having 'k' to having 'k'"),
    "flag": ("CONSTANT_MATCH BOOL_MATCH", args(lambda x, v: x + 1 if v else x - 1, True, False), "v went from True to False"),
    "none": ("CONSTANT_MATCH NONE_MATCH", args(lambda x, v: x + (v is None), None, 1), "type of v went from None to int"),
    "string": ("CONSTANT_MATCH EQUALS_MATCH", args(lambda x, v: x + len(v), "a", "bb"), "v went from 'a' to 'bb'"),
    "nan": ("CONSTANT_MATCH EQUALS_MATCH", args(lambda x, v: x + (v != v), float("nan"), 1.0), "v went from nan to 1.0"),
    "int subclass": ("CONSTANT_SUBCLASS_MATCH", args(lambda x, v: x + int(v), Count(1), Count(2)), "v went from 1 to 2"),
    "function": ("BUILTIN_MATCH ID_MATCH", args(lambda x, v: v(x), torch.sin, torch.cos), "v went from sin to cos"),
    "builtin": ("BUILTIN_MATCH", args(lambda x, v: x + v([1, 2]), max, min), "v went from max to min"),
    "class": ("CLASS_MATCH", args(lambda x, v: x + isinstance(KEY, v), Plain, Other), "v went from Plain to Other"),
    "module": ("MODULE_MATCH", args(lambda x, v: x + v.pi, torch, np), "v went from torch to numpy"),
    "length": ("SEQUENCE_LENGTH", args(lambda x, v: x + len(v), [1], [1, 2]), "length of v went from 1 to 2"),
    "tuple iterator": ("TUPLE_ITERATOR_LEN", args(lambda x, v: x + next(v), Made(lambda: iter((1, 1))), Made(lambda: iter((1, 1, 1)))), "position of v went from 2 items left to 3 items left"),
    "range iterator": ("RANGE_ITERATOR_MATCH", args(lambda x, v: x + next(v), Made(lambda: iter(range(1, 5))), Made(lambda: iter(range(2, 5)))), "position of v went from at 1 to at 2"),
    "count": ("COUNT_ITERATOR_MATCH", args(lambda x, v: x + next(v), Made(lambda: itertools.count(1)), Made(lambda: itertools.count(5))), "position of v went from at 1 to at 5"),
    "reversed": ("LIST_REVERSEITERATOR_LEN", args(lambda x, v: x + next(v), Made(lambda: reversed([1, 1])), Made(lambda: reversed([1, 1, 1]))), "position of v went from 2 items left to 3 items left"),
    "duplicate": ("DUPLICATE_INPUT", args(lambda x, v: x + v, X, X + 1), "the same tensor as x to a separate tensor"),
    "weak reference": ("TENSOR_MATCH", dead_reference, "from Tensor to None"),
    "mapping proxy": ("MAPPING_KEYS_CHECK", args(keyed, types.MappingProxyType({"a": 1}), types.MappingProxyType({"b": 1})), "keys of v went from ['a'] to ['b']"),
    "dict keys": ("DICT_KEYS_MATCH", args(keyed, {"a": 1}, {"b": 1}), "keys of v went from ['a'] to ['b']"),
    "order": ("ORDERED_DICT_ORDER_MATCH", args(lambda x, v: x + len(repr(v)), ordered("a", "b"), Made(moved)), "keys of v went from one order to another"),
    "enum key": ("TENSOR_MATCH", args(lambda x, v: v[Field.AUDIO] + 1, {Field.TEXT: X, Field.AUDIO: X + 1}, {Field.TEXT: X, Field.AUDIO: X.int()}), "dtype of v[Field.AUDIO] went"),
    "other enum key": ("DICT_KEYS_MATCH", args(keyed, {Field.TEXT: 1}, {Field.AUDIO: 1}), "Field.AUDIO"),
    "object key": ("TENSOR_MATCH", args(lambda x, v: v[KEY] + 1, {KEY: X + 1}, {KEY: X.int()}), "dtype of v[list(v)[0]] went"),
    "hooks": ("EMPTY_NN_MODULE_HOOKS_DICT", hooked, "hooks"),
    "dispatch keys": ("DISPATCH_KEY_SET_MATCH", args(lambda x, v: x + v.has(torch.DispatchKey.CPU), keys_of(X), keys_of(X.to("meta"))), "v went from one key set to another"),
    "metadata": ("TENSOR_SUBCLASS_METADATA_MATCH", args(lambda x, v: v + 1, Scaled(X, 1), Scaled(X, 2)), "v.scale went from 1 to 2"),
    "inner tensor": ("TENSOR_MATCH", args(lambda x, v: v + 1, Scaled(X, 1), Scaled(X.double(), 1)), "dtype of v went from float32 to float64"),
    "dtensor": ("DTENSOR_SPEC_MATCH", dtensors, "placement of v went from [Replicate()] to [Shard(dim=0)]"),
    "nested": ("TENSOR_MATCH", args(lambda x, v: v + 1, Made(lambda: jagged([2, 3])), Made(lambda: jagged([2, 3], torch.float64))), "dtype of v went from float32 to float64"),
    "nested batch": ("TENSOR_MATCH", args(lambda x, v: v + 1, Made(lambda: jagged([2, 3])), Made(lambda: jagged([2, 3, 4]))), "dimension 0 of v went from 2 to 3"),
    "numpy scalar": ("TENSOR_MATCH", args(lambda x, v: x * v, np.float32(1), np.float64(1)), "dtype of v went from float32 to float64"),
    "parametrized": ("TYPE_MATCH", args(lambda x, v: v(x), *(Made(lambda: weight_norm(torch.nn.Linear(4, 4))) for _ in "ab")), "one ParametrizedLinear class to another"),
    "optimizer state": ("DICT_KEYS_MATCH", adam_state, "['exp_avg']"),
    "offset": ("SHAPE_ENV", args(lambda x, v: v + 1, torch.ones(9)[3:7], torch.ones(9)[:4], dynamic=True), "storage offset of v went from 3 to 0"),
    "equal sizes": ("SHAPE_ENV", args(lambda x, v: v + 1, torch.ones(3, 3), torch.ones(5, 6), dynamic=True), "dimension 1 of v went from the same as v.shape[0] to 6"),
    "overlap": ("TENSOR_MATCH", overlapping, "from sharing memory with another input to having memory of its own"),
    "grad mode": ("GLOBAL_STATE", under(torch.no_grad), "grad mode went from on to off"),
    "function mode": ("TORCH_FUNCTION_STATE", under(Quiet), "from empty to Quiet"),
    "default device": ("DEFAULT_DEVICE", default_device, "meta"),
    "saved hooks": ("AUTOGRAD_SAVED_TENSORS_HOOKS", under(saved_hooks), "saved-tensor hooks"),
    "transforms": ("FUNCTORCH_STACK_MATCH", transforms, "stack of torch.func transforms"),
    "dual level": ("DUAL_LEVEL", dual_level, "level of forward-mode autograd"),
}  # fmt: skip

# No small program on a CPU builds these. Each has the text that its builder writes.
PRINTED = {
    "DICT_VERSION": "___dict_version(L['v']) == 7",
    "FAKE_SCRIPT_TYPE_MATCH": "___check_fake_script_type(L['v'], 1), type=<class 'A'>",
    "OPAQUE_OBJ_GUARD_FN_MATCH": "___check_opaque_guard_fn_1_c0/0",
    "COW_TENSOR_MATCH": "___cow_tensor_matches(L['v'], False)",
    "FAKE_TENSOR_MATCH": "torch._C._is_fake_tensor(L['v']) == False",
    "NO_TANGENT_MATCH": "___has_no_tangent(L['v'])",
    "CURRENT_STREAM_MATCH": "L['v'] == ___get_current_stream(torch.device('cuda'))",
    "FUNCTION_CODE_MATCH": "___check_function_code(L['v'], m.f)",
    "NATIVE_METHOD_MATCH": "___check_native_method(L['v'], builtins.dict.get)",
    "ORDERED_DICT_KEYS_MATCH": "___check_order(L['v'])",
    "FX_ANNOTATION": "torch.fx.traceback._get_current_annotation() == None",
}
PASSED_OVER = {
    "GRAD_MODE": "builds nothing: the global state has it",
    "DETERMINISTIC_ALGORITHMS": "builds nothing: the global state has it",
    "FSDP_TRAINING_STATE": "builds nothing",
    "NN_MODULE": "builds an ID_MATCH",
    "FUNCTION_MATCH": "builds an ID_MATCH",
    "NOT_NONE_MATCH": "is told as a change of type to None",
    "WEAKREF_ALIVE": "is told as a change of type to None",
    "SET_CONTAINS": "is told as DICT_CONTAINS is",
    "SET_NOT_CONTAINS": "is told as DICT_NOT_CONTAINS is",
}


def test_every_builder_is_explained_or_knowingly_passed_over():
    reached = {name for names, _, _ in PROGRAMS.values() for name in names.split()}
    assert len(BUILDERS) > 30
    assert BUILDERS - reached - PRINTED.keys() - PASSED_OVER.keys() == set()


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_failed_guard_is_one_cause_in_words(name, monkeypatch):
    builders, program, words = PROGRAMS[name]
    wanted, built = BUILDERS.intersection(builders.split()), set()
    if not wanted:
        pytest.skip("this torch has no such guard")
    create = torch._guards.Guard.create

    def noting(guard, builder):
        built.add(guard.inner_create_fn().__name__)
        return create(guard, builder)

    monkeypatch.setattr(torch._guards.Guard, "create", noting)
    with inspector.record() as rec:
        program()
    told = [str(cause) for cause in rec.calls[-1].causes]
    assert len(told) == 1 and words in told[0] and not OPAQUE.search(told[0]), told
    assert wanted & built
    shown = [
        guard.text for each in rec.compilations for guard in each.guards if not guard.boilerplate
    ]
    assert not [text for text in shown if OPAQUE.search(text)]
    assert all(finding.fix for finding in rec.findings if finding.kind != "error")


@pytest.mark.parametrize("code", PRINTED.values(), ids=PRINTED)
def test_a_printed_guard_has_words(code):
    assert form_of(code).wording


def test_a_guard_on_a_modules_own_tables_is_not_told_as_one_on_the_module():
    class Counting(torch.nn.Module):
        seen = 0

        def forward(self, x):
            self.seen += 1
            return x + self.seen

    with inspector.record() as rec:
        torch.compile(Counting(), backend="eager")(torch.ones(2))
    own = [guard for guard in rec.compilations[0].guards if guard.name == "self"]
    assert [guard.text for guard in own if not guard.boilerplate] == ["has type Counting"]
    texts = {guard.text for guard in own}
    assert "its _buffers has no 'seen'" in texts and "has type dict" not in texts


def test_a_context_variable_is_named():
    if not hasattr(sources, "ContextVarGetSource"):
        pytest.skip("this torch breaks the graph there")
    with inspector.record() as rec:
        context_variable()
    assert [str(cause) for cause in rec.calls[1].causes] == ["LEVEL.get() went from 1 to 2"]


def test_every_source_is_spelt_in_the_users_names():
    base = sources.LocalSource("v")
    examples = {
        "member": "a",
        "index": 0,
        "idx": 0,
        "idx_key": 0,
        "is_int": True,
        "prop": sources.TensorProperty.SIZE,
    }
    spelt = {}
    for name, kind in vars(sources).items():
        if (
            inspect.isclass(kind)
            and issubclass(kind, sources.ChainedSource)
            and name != "ChainedSource"
        ):
            required = [
                f.name
                for f in dataclasses.fields(kind)
                if f.init and f.default is dataclasses.MISSING
            ]
            required += ["idx"] * (name == "TensorPropertySource")
            given = (
                examples | {"member": "cell_contents"} if name == "CellContentsSource" else examples
            )
            spelt[name] = user_name(kind(base, **{f: given[f] for f in required[1:]}).name)
    assert len(spelt) > 30
    assert {n: text for n, text in spelt.items() if OPAQUE.search(text) or "v" not in text} == {}
