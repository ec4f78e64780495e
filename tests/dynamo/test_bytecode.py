"""The stage `bytecode`: run with stand-ins for the graph, it does what the function does."""

import ast
import re

import pytest
import torch

import inspector
from inspector.dynamo import bytecode
from inspector.model import Detail

LOG = []


class Counter(torch.nn.Module):
    def forward(self, x):
        y = x.sin()
        LOG.append(y)
        self.steps = 3
        print("shape", y.shape, end="!")
        return y + 1


def branch(x):
    y = x * 2
    if y.sum() > 0:
        return y + 1
    return y - 1


def in_context(x):
    with torch.no_grad():
        y = x + 1
        print(*[1, 2], **{"sep": "-"})
        return y * 2


def closure(x):
    scale = x.cos()
    print()
    return (lambda: scale * x)()


def nested(x):
    return {"a": branch(x + 1), "b": (x.cos().item(), x)}


def recorded(fn):
    with inspector.record() as rec:
        torch.compile(fn, backend="eager")(torch.ones(1))
    return rec.compilations


def run(stage, outputs, *args):
    names = dict.fromkeys(re.findall(r"resume\w*", stage.text), lambda *given: given)
    names |= {"graph": lambda *_: outputs, "torch": torch}
    exec(stage.text, names := names | {"LOG": LOG})
    return names[ast.parse(stage.text).body[0].name](*args)


def test_side_effects_and_the_breaking_call_are_plain_statements(capsys):
    first, last = recorded(Counter())
    assert "bytecode" not in last.stages
    LOG.clear(), capsys.readouterr()
    handed_on = run(first.stages["bytecode"], ["y"], module := Counter(), "x")
    assert (LOG, module.steps, capsys.readouterr().out) == (["y"], 3, "shape torch.Size([1])!")
    assert "y" in handed_on and len(first.stages["bytecode"].text.splitlines()) < 9


def test_a_branch_is_an_if():
    stage = recorded(branch)[0].stages["bytecode"]
    (test,) = [each for each in ast.walk(ast.parse(stage.text)) if isinstance(each, ast.If)]
    assert ast.unparse(test.test) == "outputs[0]"
    assert len(set(re.findall(r"return (resume\w*)\(outputs\[1\]\)", stage.text))) == 2


@pytest.mark.parametrize("fn", [in_context, closure, nested])
def test_it_is_python_without_dynamos_own_names(fn):
    stages = [each.stages["bytecode"] for each in recorded(fn) if each.ends_at]
    assert stages
    for stage in stages:
        assert ast.parse(stage.text) and "graph(" in stage.text and "resume" in stage.text
        assert "__import" not in stage.text and "pregraph" not in stage.text


def test_what_cannot_be_read_is_listed_as_it_is():
    def loop(values):
        for each in values:
            print(each)

    bytecode.add_stage(loop.__code__, detail := Detail())
    assert "FOR_ITER" in detail.stages["bytecode"].text
    assert "could not be read" in detail.stages["bytecode"].note
