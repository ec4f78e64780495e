"""Errors come first and whole, and a break says where it is and whose it is."""

import importlib
import logging
import re
import warnings

import pytest
import torch

import inspector
from inspector.analysis.findings import findings
from inspector.model import Break, BreakKind, Compilation, Journal, Skip, SkipKind


def record_calls(fn, *calls, **options):
    compiled = torch.compile(fn, **{"backend": "eager"} | options)
    with inspector.record() as rec:
        for args in calls:
            try:
                compiled(*args)
            except Exception:
                continue
    return rec


def test_a_shape_error_has_real_sizes_and_outranks_a_recompile():
    def project(x, weight):
        hidden = x.relu()
        return hidden @ weight

    weight = torch.ones(4, 2)
    rec = record_calls(
        project, *[(torch.ones(shape), weight) for shape in [(3, 4), (5, 4), (7, 6)]]
    )
    first = rec.findings[0]
    assert first.kind == "error"
    assert "(7, 6) and (4, 2)" in first.message
    assert "FakeTensor" not in first.message
    assert first.location.code == "return hidden @ weight"
    assert "varying_size" in {each.kind for each in rec.findings[1:]}


def test_a_break_under_fullgraph_is_one_error_with_the_breaks_fix():
    def sign(x):
        if x.sum() > 0:
            return x
        return -x

    (finding,) = record_calls(sign, (torch.ones(2),), fullgraph=True).findings
    assert finding.kind == "error"
    assert finding.location.code == "if x.sum() > 0:"
    assert "torch.where" in finding.fix


def test_a_failed_backend_is_named():
    def fragile(graph, inputs):
        raise NotImplementedError("no kernel for sin")

    (finding,) = record_calls(lambda x: x.sin(), (torch.ones(2),), backend=fragile).findings
    assert "`fragile`" in finding.message
    assert "no kernel for sin" in finding.message


def test_no_known_fix_is_not_labelled_as_untried_advice():
    journal = Journal()
    journal.compilations.append(Compilation("0/0", "f", error="AssertionError: a bug in torch"))
    journal.skips.append(Skip(SkipKind.OTHER, "g"))
    found = findings(journal)
    assert {each.kind for each in found} == {"error", "uncompiled"}
    assert all("No fix is known" in each.fix and not each.is_untried for each in found)


def test_an_error_of_the_data_is_told_too():
    def pick(x, index):
        return x[index]

    calls = [(torch.ones(3), torch.tensor([n])) for n in (0, 9)]
    (finding,) = record_calls(pick, *calls).findings
    assert finding.kind == "error"
    assert "index 9 is out of bounds" in finding.message


@pytest.fixture(params=["site-packages", "dist-packages"])
def library(request, tmp_path, monkeypatch):
    name = f"layers_in_{request.param[:4]}"
    folder = tmp_path / request.param
    folder.mkdir()
    (folder / f"{name}.py").write_text(
        "import logging, warnings\n"
        "log = logging.getLogger(__name__)\n"
        "class Block:\n"
        "    def loud(self, x):\n"
        "        print('called')\n"
        "        return x + 1\n"
        "    def wary(self, x):\n"
        "        warnings.warn('old')\n"
        "        return x + 1\n"
        "    def logs(self, x):\n"
        "        log.info('called')\n"
        "        return x + 1\n"
        "    def peek(self, x):\n"
        "        return x * 2 if x.sum() > 0 else x\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(importlib.sys.modules, name, raising=False)
    return importlib.import_module(name)


def test_a_librarys_break_stands_at_the_users_line_and_asks_no_edit_of_it(library):
    block = library.Block()

    def model(x):
        return block.peek(x.sin()).cos()

    rec = record_calls(model, (torch.ones(2),))
    (site,), (finding,) = rec.breaks, rec.findings
    assert site.location.code == "return block.peek(x.sin()).cos()"
    assert (site.library, site.layer) == (library.__name__, "Block.peek")
    assert "torch.where" not in finding.fix


@pytest.mark.filterwarnings("ignore:old")
@pytest.mark.parametrize("method", ["loud", "wary", "logs"])
def test_a_librarys_message_is_silenced_from_outside(library, method):
    layer = getattr(library.Block(), method)

    def model(x):
        return layer(x.sin()).cos()

    (finding,) = record_calls(model, (torch.ones(2),)).findings
    torch._dynamo.reset()
    with torch._dynamo.config.patch({re.search(r"config\.(\w+)", finding.fix)[1]: set()}):
        exec(finding.fix.split("`")[1], {"torch": torch, "logging": logging, "warnings": warnings})
        after = record_calls(model, (torch.ones(2),))
    assert (len(after.compilations), after.breaks) == (1, [])


@pytest.mark.portable
@pytest.mark.parametrize(
    ("version", "logger", "option"),
    [
        ("2.9.1", "logging.Logger.info", "ignore_logger_methods"),
        ("2.10.0+cu128", "print", "reorderable_logging_functions"),
        ("2.11.0", "print", "ignore_logging_functions"),
        ("3.0.0", "logging.Logger.info", "ignore_logging_functions"),
    ],
)
def test_advice_names_an_option_that_the_recorded_torch_has(version, logger, option):
    site = Break(BreakKind.SIDE_EFFECT, "a message", library="layers", logger=logger)
    (finding,) = findings(Journal(breaks=[site], environment={"torch": version}))
    assert f"`torch._dynamo.config.{option}.add({logger})`" in finding.fix


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_break_that_cannot_be_resumed_is_an_error_only_where_none_is_allowed(fullgraph):
    def guarded(x):
        try:
            print(end="")
        finally:
            x = x + 1
        return x

    (finding,) = record_calls(guarded, (torch.ones(2),), fullgraph=fullgraph).findings
    assert finding.kind == ("error" if fullgraph else "uncompiled")
    assert finding.location.code == 'print(end="")'


def test_a_break_keeps_its_whole_reason_and_names_what_was_not_traced():
    class Opaque:
        pass

    def add(x, other):
        return torch.add(x.sin(), other)

    (site,) = record_calls(add, (torch.ones(2), Opaque())).breaks
    assert site.operand == "Opaque"
    assert not site.reason.endswith("e.g.")
    assert site.id.startswith("GB")


def test_an_unbacked_size_is_listed_with_the_symbols():
    x = torch.ones(5, 3)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    (compilation,) = record_calls(lambda rows: rows * 2, (x,)).compilations
    assert list(compilation.symbols.values()) == ["rows.shape[0] (unbacked)"]


def test_errors_from_one_line_are_one_finding_with_a_count():
    def look(table, index):
        if index.dim() == 2:
            raise KeyError("a matrix")
        return table[index]

    calls = [(torch.ones(4), torch.tensor([10 + number // 2])) for number in range(30)]
    rec = record_calls(look, *calls, (torch.ones(4), torch.ones(1, 1)))
    many, lone = sorted((f.message for f in rec.findings if f.kind == "error"), key=len)[::-1]
    assert "index 10 " in many and "the first of 30 similar errors" in many
    assert "a matrix" in lone and "similar errors" not in lone


def test_compiles_that_fail_on_one_line_are_one_finding_too():
    calls = [(torch.ones(size), torch.ones(size + 1)) for size in (2, 4, 6)]
    (finding,) = record_calls(lambda x, y: x @ y, *calls, dynamic=False).findings
    assert "the first of 3 similar errors" in finding.message
