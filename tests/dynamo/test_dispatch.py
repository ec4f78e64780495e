import torch
from torch.overrides import TorchFunctionMode

import inspector

EAGER_LOG = []


def log(handler, func):
    if not torch.compiler.is_compiling():
        EAGER_LOG.append((handler, func.__name__))


class Outer(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        log(type(self).__name__, func)
        return func(*args, **(kwargs or {}))


class Inner(Outer):
    pass


class Parent(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        log("Parent", func)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Child(Parent):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        log("Child", func)
        if func is torch.add:
            return NotImplemented
        return super().__torch_function__(func, types, args, kwargs)


def recorded(fn, *args):
    with inspector.record() as rec:
        torch.compile(fn, backend="eager")(*args)
    return rec


def combine(parent, child):
    total = torch.add(parent, child)
    return total, torch.mul(parent, child)


def test_the_order_is_eagers_for_two_modes_a_subclass_and_its_parent():
    args = torch.ones(2).as_subclass(Parent), torch.ones(2).as_subclass(Child)
    EAGER_LOG.clear()
    with Outer(), Inner():
        combine(*args)
        eager = list(EAGER_LOG)
        rec = recorded(combine, *args)
    assert [handler for handler, _ in eager] == ["Inner", "Outer", "Child", "Parent"] * 2
    assert [(each.handler, each.op) for each in rec.dispatches] == eager
    add = rec.dispatches[:4]
    assert [each.declined for each in add] == [False, False, True, False]
    assert [each.handler_kind for each in add] == ["mode", "mode", "subclass", "subclass"]
    assert [each.depth for each in add] == [0, 1, 2, 2]
    assert {each.location.code for each in add} == {"total = torch.add(parent, child)"}
    [compilation] = rec.compilations
    assert compilation.modes == ("Outer", "Inner")
    stage = compilation.stages["dynamo"]
    assert [[stage.node(name).op for name in each.nodes] for each in add] == [
        ["add"],
        ["add"],
        [],
        ["add"],
    ]


def test_a_restart_after_a_graph_break_lists_each_offer_once():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos() * x.shape[0]

    x = torch.ones(2)
    with Outer():
        rec = recorded(broken, x)
    assert [each.op for each in rec.dispatches if each.nodes] == ["sin", "cos", "mul"]


def test_the_default_device_is_a_mode():
    with torch.device("meta"):
        rec = recorded(lambda: torch.ones(2) + 1)
    assert rec.compilations[0].modes == ("DeviceContext",)
    assert (rec.dispatches[0].handler, rec.dispatches[0].op) == ("DeviceContext", "ones")


def test_an_object_that_is_no_tensor():
    class Scaled:
        def __init__(self, value):
            self.value = value

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func(args[0].value * 2)

    [dispatch] = recorded(lambda s: torch.sin(s), Scaled(torch.ones(2))).dispatches
    assert (dispatch.handler, dispatch.handler_kind, len(dispatch.nodes)) == ("Scaled", "object", 2)


def test_breaks_and_recompiles_are_tied_to_the_class():
    class Chatty(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.sin:
                print("sin")
            return func(*args, **(kwargs or {}))

    compiled, x = torch.compile(lambda x: torch.sin(x + 1), backend="aot_eager"), torch.ones(2)
    with inspector.record() as rec:
        compiled(x)
        with Chatty():
            compiled(x)
    assert any(c.kind == "function_mode" and "Chatty" in str(c) for c in rec.calls[1].causes)
    assert any("Chatty" in site.culprit for site in rec.breaks)


def test_plain_tensors_are_offered_to_nothing():
    assert recorded(combine, torch.ones(2), torch.ones(2)).dispatches == []
