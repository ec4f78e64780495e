import json
import re
import subprocess
import sys

import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

import inspector
from inspector.observe import hub
from inspector.settings import settings
from inspector.views.requests import RequestHandler

pytestmark = [pytest.mark.portable, pytest.mark.notebook]

CELL = """%%inspect -o rec

@torch.compile(backend="eager")
def wave(signal):
    return signal.sin() + 1
wave(torch.ones(4))
"""


def test_the_cell_runs_as_usual(shell):
    shell.run_cell("1", store_history=True)
    result = shell.run_cell(CELL + "{'last': 7}", store_history=True)
    assert result.result == {"last": 7} and "wave" in shell.user_ns
    location = shell.user_ns["rec"].compilations[0].stages["dynamo"].node("sin").location
    assert (str(location), location.code) == ("In[2] line 5", "return signal.sin() + 1")


@pytest.mark.parametrize(
    ("ending", "shown"),
    [("seen.pop();", None), ("seen.pop();  # hush\n", None), ("1; seen.pop()  # loud;", 7)],
)
def test_a_closing_semicolon_hides_the_last_value(shell, ending, shown):
    result = shell.run_cell(f"%%inspect\nseen = [7]\n{ending}", store_history=True)
    assert result.success and result.result == shown and shell.user_ns["seen"] == []


def test_after_an_exception_the_recording_is_shown_and_bound(shell):
    with capture_output() as captured:
        result = shell.run_cell(CELL + "1 / 0")
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    assert len(shell.user_ns["rec"].calls) == 1
    assert "wave" in str([output.data for output in captured.outputs])


def test_other_magics_work_inside(shell):
    assert shell.run_cell("%%inspect\n%%time\nanswer = 42").success
    assert shell.user_ns["answer"] == 42


def test_recording_across_cells(shell):
    shell.run_cell("f = torch.compile(lambda x: x + 1, backend='eager')")
    for cell in ("%inspect on", "f(torch.ones(2))", "f(torch.ones(2))", "%inspect off"):
        assert shell.run_cell(cell).success
    shell.run_cell("f(torch.ones(2))")
    with capture_output() as captured:
        shell.run_cell("%inspect")
    assert "2 calls" in str([output.data for output in captured.outputs])


@pytest.mark.parametrize(
    ("expression", "shown"), [("wave", "wave"), ("rec", "1 call"), ("torch.ops.aten.add_", "alpha")]
)
def test_inspecting_an_expression(shell, expression, shown):
    shell.run_cell(CELL)
    with capture_output() as captured:
        shell.run_line_magic("inspect", expression)
    assert shown in str([output.data for output in captured.outputs])


@pytest.mark.parametrize(
    ("line", "cell", "message"),
    [
        ("--output x", "1", "only -o NAME"),
        ("-o 3x", "1", "only -o NAME"),
        ("", "await f()", "only as the first line"),
        ("on -x", None, "only -o NAME"),
        ("3", None, "takes a compiled function.*got int"),
        ("nowhere", None, "on, off or an expression"),
        ("off", None, "nothing is being recorded"),
        ("", None, "nothing is recorded yet"),
    ],
)
def test_mistakes_get_one_line(shell, line, cell, message):
    with pytest.raises(UsageError, match=message) as raised:
        shell.find_cell_magic("inspect")(line, cell)
    assert "\n" not in str(raised.value)


def test_config_and_unloading(shell):
    shell.run_line_magic("config", "Inspector.max_compilations = 7")
    assert settings.max_compilations == 7
    shell.run_line_magic("inspect", "on")
    shell.run_line_magic("reload_ext", "inspector")
    assert not hub.journals
    assert [type(each).__name__ for each in shell.configurables].count("Inspector") == 1
    shell.run_line_magic("unload_ext", "inspector")
    assert shell.find_line_magic("inspect") is shell.find_cell_magic("inspect") is None
    assert "inspector." not in repr(shell.configurables) + repr(shell.magics_manager.registry)
    assert settings.max_compilations == 200


def test_loading_imports_no_compiler():
    program = (
        "import sys, IPython; IPython.InteractiveShell().run_line_magic('load_ext', 'inspector');"
        "print({'torch', 'pytensor', 'jax'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_an_empty_recording_says_how_to_start():
    with inspector.record() as rec:
        pass
    assert "torch.compile" in str(rec)


def printed(shell, cell):
    with capture_output() as captured:
        result = shell.run_cell(cell, store_history=True)
    return result, captured.stdout + str([output.data for output in captured.outputs])


def test_inspect_on_binds_a_name_and_can_be_run_again(shell):
    shell.run_cell("f = torch.compile(lambda x: x + 1, backend='eager')")
    shell.run_cell("%inspect on -o run")
    shell.run_cell("f(torch.ones(2))")
    result, text = printed(shell, "%inspect on -o same")
    assert result.success and "1 call" in text
    assert shell.user_ns["run"] is shell.user_ns["same"] is inspector.last()
    shell.run_cell("%inspect off")
    assert not hub.journals


def test_inspect_on_with_new_options_starts_a_new_recording(shell):
    shell.run_cell("f = torch.compile(lambda x: x + 1, backend='eager')")
    for start in ("-o warm", "--fresh -o cold", "--fresh -o colder", "--check -o checked"):
        _, text = printed(shell, f"%inspect on {start}")
        assert ("was ended" in text) == (start != "-o warm")
        shell.run_cell("f(torch.ones(2))")
    shell.run_cell("%inspect on --check -o same")
    shell.run_cell("%inspect off")
    recordings = [shell.user_ns[name] for name in ("warm", "cold", "colder", "checked")]
    outcomes = [[call.outcome for call in each.calls] for each in recordings]
    assert outcomes == [["compile"], ["compile"], ["compile"], ["hit"]]
    assert shell.user_ns["same"] is recordings[-1] and recordings[-1]._journal.watched


def test_the_static_copy_is_up_to_date_when_a_cell_ends(shell):
    shell.display_formatter.active_types = ["text/plain", "text/html"]
    shell.run_cell("f = torch.compile(lambda x: x + 1, backend='eager')")
    shell.run_cell("%inspect on -o run")
    shell.run_cell("for _ in range(7): f(torch.ones(2))")
    (widget,) = shell.user_ns["run"]._shown()._widgets
    assert "7 calls" in widget._copy["text/html"]


def test_a_cell_can_await(shell):
    cell = CELL + "import asyncio\nawait asyncio.sleep(0)\nwave(torch.ones(4))\n"
    result = shell.run_cell(cell + "await asyncio.sleep(0, 7)")
    assert result.result == 7
    assert [call.outcome for call in shell.user_ns["rec"].calls] == ["compile", "hit"]


@pytest.mark.parametrize("body", ["1 +", "1 / 0"])
def test_a_cell_that_fails_is_not_told_how_to_start(shell, body):
    result, text = printed(shell, f"%%inspect\n{body}")
    assert not result.success and "Call something" not in text


@pytest.mark.slow
def test_cells_keep_their_numbers_and_their_lines(shell):
    shell.run_cell("1", store_history=True)
    shell.run_cell("%precision 3\ndef shift(x):\n    return x + 1", store_history=True)
    cell = "%%inspect -o rec\n%precision 3\n!echo\n"
    shell.run_cell(
        cell + "torch.compile(lambda x: shift(x) * 2)(torch.ones(2))", store_history=True
    )
    linked = RequestHandler(shell.user_ns["rec"]._journal).linked("0/0")
    assert sorted(linked.files.values()) == ["In[2]", "In[3]"]
    shown = [line.strip() for line in linked.listing("source", next(iter(linked.files))).lines]
    assert shown[:3] == ["", "", ""] and shown[3].startswith("torch.compile(lambda")


def test_a_nodes_expression_always_fetches_that_node(shell):
    def expression(recording):
        details = recording._shown()._handler.answer(["node", "0/0", "dynamo", "sin"])["details"]
        return re.search(r'"data-copy": "(.*?)"', json.dumps(details))[1]

    shell.run_cell("import inspector")
    shell.run_cell(CELL.replace(" -o rec", ""))
    first = inspector.last()
    node = first.compilations[0].stages["dynamo"].node("sin")
    assert expression(first).startswith("inspector.last().")
    assert shell.ev(expression(first)) is node
    revision = first._shown()._handler.overview()["revision"]
    shell.run_cell(CELL)
    assert first._shown()._handler.overview()["revision"] > revision
    assert shell.ev(expression(first)) is node


def test_profile_times_the_kernels_of_a_cell(shell):
    cell = "f = torch.compile(lambda x: x + 1)\nfor _ in range(4): f(torch.ones(4))"
    with capture_output():
        shell.run_cell(f"%%inspect --profile -o rec\n{cell}").raise_error()
    (profile,) = shell.user_ns["rec"].profiles
    assert profile.kernels[0].location.line == 2


@pytest.mark.slow
def test_python_exits_quietly_after_what_we_compiled_is_dropped():
    cell = (
        "step = torch.compile(lambda x: x.sin() if x.sum() > 0 else x, backend='eager')\n"
        "step(torch.ones(3))"
    )
    cells = ["import torch, inspector\n%load_ext inspector"]
    cells += [f"%%inspect {flag}\n{cell}" for flag in ("--fresh", "--fix")]
    cells += ["inspector.check(step, torch.ones(3))"]
    program = (
        "from IPython import InteractiveShell\n"
        f"for cell in {cells!r}: InteractiveShell.instance().run_cell(cell).raise_error()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "KeyError" not in done.stderr, done.stderr
