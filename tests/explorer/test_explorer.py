"""`explore`, driven through its controls as a user would, on the real compilers."""

import logging
import re
import sys

import ipywidgets
import numpy as np
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import inspector
from inspector import InspectorError
from inspector.explorer import rehearsal

pytestmark = pytest.mark.portable


class Driver:
    def __init__(self, fn, *args, **options):
        self.widget = inspector.explore(fn, *args, **options)
        self.set("backend", "eager")

    def controls(self, box=None):
        for child in (box or self.widget).children:
            yield from self.controls(child) if isinstance(child, ipywidgets.Box) else [child]

    def named(self, name):
        return next(each for each in self.controls() if getattr(each, "description", "") == name)

    def set(self, name, value):
        self.named(name).value = value

    @property
    def text(self):
        shown = " ".join(each.value for each in self.controls() if type(each) is ipywidgets.HTML)
        return re.sub(r"<[^>]*>", "", shown)

    def run(self, forecast):
        """Checks the forecast, presses Run and gives the call."""
        assert forecast in self.text
        self.named("Run").click()
        return self.widget.recording.calls[-1]


def wave(signal, gain=2):
    return signal.sin() * gain


def broken(signal):
    signal = signal.sin()
    torch._dynamo.graph_break()
    return signal.cos()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, features):
        return self.fc(features).relu()


def test_each_forecast_comes_true():
    driver = Driver(wave, torch.ones(4))
    assert driver.run("will compile").outcome == "compile"
    assert driver.run("will hit").outcome == "hit"
    for control, value, kind in [
        ("dim 0", 6, "shape"),
        ("dtype", "float64", "dtype"),
        ("grad mode", "no_grad", "grad_mode"),
        ("device", "meta", "device"),
    ]:
        driver.set(control, value)
        call = driver.run("will recompile")
        assert (call.outcome, [cause.kind for cause in call.causes]) == ("recompile", [kind])
    driver.set("dim 0", 9)
    assert driver.run("will hit").outcome == "hit"
    assert "float64[9] on meta" in driver.text
    driver.set("backend", "aot_eager")
    assert driver.run("will compile").outcome == "compile"
    ids = [each.id for each in driver.widget.recording.compilations]
    assert len(ids) == len(set(ids)) == 6
    assert driver.widget.selection == {"call": 7}


@pytest.mark.parametrize(
    "make", [lambda: wave, Net, lambda: nn.Sequential(Net()), lambda: torch.sin]
)
def test_its_cache_and_the_users_are_apart(make):
    theirs = torch.compile(make(), backend="eager")
    theirs(torch.ones(2, 3))
    driver = Driver(theirs, torch.ones(2, 3))
    assert driver.run("will compile").outcome == "compile"
    driver.set("dim 0", 5)
    (cause,) = driver.run("will recompile").causes
    assert cause.name in ("signal", "features", "input", "args_0")
    driver.named("Reset").click()
    call = driver.run("will compile")
    assert call.outcome == "compile" and not call.compilations[0].symbols
    with inspector.record() as rec:
        theirs(torch.ones(2, 3))
    assert [each.outcome for each in rec.calls] == ["hit"]
    assert len(inspector.peek(theirs).compilations) == 1
    assert "redefined" not in [finding.kind for finding in driver.widget.recording.findings]


def test_a_graph_break_makes_a_hit_uncertain_and_reset_clears_both_halves():
    driver = Driver(lambda x: broken(x) + 1, torch.ones(4))
    built = len(driver.run("will compile").compilations)
    assert driver.run("may hit").outcome == "hit"
    driver.named("Reset").click()
    driver.run("will compile")
    assert len(driver.widget.recording.compilations) == 2 * built


def test_the_users_module_and_arguments_stay_as_they_were():
    net, given = Net(), torch.ones(2, 3)
    driver = Driver(net, given)
    driver.set("device", "meta")
    assert driver.run("will compile").outcome == "compile"
    Driver(lambda x: x.add_(1), given).run("will compile")
    assert net.fc.weight.device.type == "cpu" and given.eq(1).all()


def test_nested_keyword_and_transposed_inputs_resize_with_valid_values():
    def look_up(batch, *, table):
        return table[batch["ids"]]

    ids = torch.tensor([[0, 1, 2], [2, 1, 0]]).T
    driver = Driver(look_up, {"ids": ids}, kwargs={"table": torch.rand(3, 5)})
    driver.run("will compile")
    driver.set("dim 0", 50)
    assert [cause.kind for cause in driver.run("will recompile").causes] == ["shape"]
    assert "float32[50, 2, 5]" in driver.text


def test_the_recompile_limit_is_foreseen():
    with torch._dynamo.config.patch(recompile_limit=2):
        driver = Driver(wave, torch.ones(4))
        driver.run("will compile")
        driver.set("dtype", "float64")
        driver.run("will recompile")
        driver.set("dtype", "float16")
        assert driver.run("will run eagerly").outcome == "eager"


def test_a_bad_size_is_not_also_logged_with_a_traceback(caplog):
    driver = Driver(Net(), torch.ones(2, 3))
    driver.set("dim 1", 4)
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(caplog.handler)
    try:
        assert driver.run("will fail").outcome == "error"
    finally:
        logger.removeHandler(caplog.handler)
    assert "Traceback" not in caplog.text and not logger.filters


def test_errors_appear_in_the_widget():
    driver = Driver(Net(), torch.ones(2, 3))
    driver.set("dim 1", 4)
    assert "mat1 and mat2 shapes cannot be multiplied (2x4 and 3x3)" in driver.text
    assert driver.run("will fail").outcome == "error"
    assert driver.text.count("mat1 and mat2 shapes cannot be multiplied (2x4 and 3x3)") == 1
    assert "will fail" in driver.text
    assert "FakeTensor" not in driver.text + str(driver.widget.recording)
    assert not driver.widget.recording.findings
    driver.set("dim 1", -1)
    assert "will fail" in driver.text and "negative size" in driver.text
    driver.set("dim 1", 10**12)
    assert "elements" in driver.text
    driver.set("dim 1", 3)
    assert driver.run("will compile").outcome == "compile"


def test_runs_inside_another_recording_appear_in_both():
    with inspector.record() as rec:
        driver = Driver(wave, torch.ones(4))
        driver.run("will compile")
        driver.run("will hit")
    for recording in (rec, driver.widget.recording):
        assert [call.outcome for call in recording.calls] == ["compile", "hit"]
        assert len(recording.compilations) == 1


def test_a_pytensor_function():
    import pytensor
    import pytensor.tensor as pt

    v = pt.dvector("v")
    driver = Driver(pytensor.function([v], pt.exp(v).sum(), mode="PYTORCH"), np.zeros(3))
    assert "rewritten" in driver.run("will compile").compilations[0].stages
    assert driver.run("will hit").outcome == "hit"
    driver.set("dim 0", 5)
    assert [cause.name for cause in driver.run("will recompile").causes] == ["v"]
    driver.named("Reset").click()
    assert driver.run("will compile").outcome == "compile"


def test_what_cannot_be_explored_is_refused():
    with pytest.raises(InspectorError, match="explore takes"):
        inspector.explore(3)
    with pytest.raises(InspectorError, match="wave cannot take these arguments"):
        inspector.explore(wave)
    with pytest.raises(TypeError, match="devcie"):
        inspector.explore(wave, torch.ones(1), devcie="cpu")


def test_inputs_that_cannot_work_take_up_no_room_in_the_cache():
    with torch._dynamo.config.patch(recompile_limit=2):
        driver = Driver(lambda x, index: x[index], torch.ones(3), torch.tensor([5]))
        driver.set("dynamic", "False")
        for size in (2, 3, 4, 5):
            driver.set("dim 0", size)
            assert driver.run("will fail").outcome == "error"
            assert "will fail" in driver.text
        driver.set("dim 0", 9)
        assert driver.run("will compile").outcome == "compile"
    assert not driver.widget.recording.findings


def test_a_run_leaves_the_model_the_random_state_and_python_state_as_they_were():
    seen = []

    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, x):
            seen.append(1)
            return nn.functional.dropout(self.norm(x))

    def state():
        return [each.tolist() for each in (*net.state_dict().values(), torch.get_rng_state())]

    net, batch = Noisy(), torch.randn(4, 3)
    before, driver = state(), Driver(net, batch)
    assert driver.run("will compile").outcome == "compile"
    assert driver.run("will hit").outcome == "hit"
    assert (state(), seen) == (before, [])


def test_a_run_leaves_shared_variables_as_they_were_and_follows_them():
    import pytensor
    import pytensor.tensor as pt

    v, total = pt.dvector("v"), pytensor.shared(np.zeros(3), name="total")
    driver = Driver(pytensor.function([v], total, "PYTORCH", {total: total + v}), np.ones(3))
    assert driver.run("will compile").outcome == "compile"
    assert total.get_value().tolist() == [0, 0, 0]
    total.set_value(np.zeros(2))
    call = driver.run("")
    assert (call.outcome, len(driver.widget.recording.findings)) == ("error", 1)
    total.set_value(np.zeros(3))
    assert driver.run("").outcome == "hit"


def test_a_recurrent_layer_is_not_promised_a_graph():
    driver = Driver(nn.LSTM(3, 3), torch.ones(2, 3))
    outcome = driver.run("recurrent layers").outcome
    assert "will compile" not in driver.text
    assert ("will run eagerly" in driver.text) == (outcome == "eager")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_forecast_follows_what_a_cell_changes(device):
    main, shell = sys.modules["__main__"], InteractiveShell.instance()
    try:
        shell.user_ns["model"] = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
        driver = Driver(shell.user_ns["model"], torch.ones(2, 3))
        driver.set("device", device)
        driver.run("will compile")
        assert "will hit" in driver.text
        shell.run_cell("model.eval()")
        assert driver.run("will recompile").outcome == "recompile"
    finally:
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main


def test_inputs_that_will_raise_are_not_promised_a_recompile_or_a_hit():
    driver = Driver(Net(), torch.ones(2, 3))
    driver.run("will compile")
    driver.set("dtype", "float64")
    assert "same dtype" in driver.text and driver.run("will fail").outcome == "error"
    driver = Driver(lambda x, index: x[index], torch.ones(9), torch.tensor([5]))
    driver.set("dynamic", "True")
    driver.run("will compile")
    driver.set("dim 0", 4)
    assert "out of bounds" in driver.text and driver.run("will fail").outcome == "error"


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_failure_is_forgotten_once_the_module_suits_the_inputs(shell, device):
    shell.user_ns["model"] = Net()
    driver = Driver(shell.user_ns["model"], torch.ones(2, 3))
    driver.set("device", device)
    driver.set("dim 1", 4)
    assert driver.run("will fail").outcome == "error"
    shell.run_cell("model.fc = torch.nn.Linear(4, 3)")
    assert driver.run("will compile").outcome == "compile"
    shell.run_cell("model.fc = torch.nn.Linear(5, 3)")
    assert driver.run("will fail").outcome == "error"


def test_a_failure_is_forgotten_once_a_global_suits_the_inputs(shell):
    shell.run_cell("weight = torch.ones(3)\ndef scale(x): return x * weight")
    driver = Driver(shell.user_ns["scale"], torch.ones(4))
    assert driver.run("will fail").outcome == "error"
    shell.run_cell("weight = torch.ones(4)")
    assert driver.run("will compile").outcome == "compile"


def test_large_or_slow_inputs_are_not_tried_before_run(monkeypatch):
    driver = Driver(Net(), torch.ones(2, 3))
    driver.set("dim 1", 10**5)
    assert driver.run("not tried").outcome == "error"
    assert "will fail" in driver.text
    monkeypatch.setattr(rehearsal, "MOST_SECONDS", -1)
    driver.set("dim 1", 4)
    assert "not tried" in driver.text and "will fail" not in driver.text


def test_reset_leaves_no_finding_in_an_open_recording():
    with inspector.record() as rec:
        driver = Driver(wave, torch.ones(4))
        driver.run("will compile")
        driver.named("Reset").click()
        driver.run("will compile")
        torch.compile(wave, backend="eager")(torch.ones(4))
    assert not rec.findings
    assert inspector.last() is rec


def test_sizes_that_varied_under_one_backend_are_not_symbolic_under_another():
    driver = Driver(wave, torch.ones(4))
    driver.run("will compile")
    driver.set("dim 0", 6)
    assert driver.run("will recompile").compilations[0].symbols
    driver.set("backend", "aot_eager")
    assert not driver.run("will compile").compilations[0].symbols


def test_the_code_behind_the_button_is_not_taken_for_the_caller():
    with inspector.record() as rec:
        driver = Driver(wave, torch.ones(4))
        driver.run("will compile")
        driver.set("dim 0", 6)
        driver.run("will recompile")
    for recording in (rec, driver.widget.recording):
        assert "mark_dynamic(signal, 0)" in recording.findings[0].fix


def test_a_refused_size_is_told_in_plain_words():
    driver = Driver(wave, torch.ones(4))
    driver.set("dim 0", -1)
    driver.named("Run").click()
    assert "InspectorError" not in driver.text and "`" not in driver.text


def test_a_long_result_says_that_it_goes_on():
    driver = Driver(lambda rows: rows.unbind(), torch.ones(11, 2))
    driver.run("will compile")
    assert "… and 3 more" in driver.text


def test_an_interrupted_run_says_so_and_is_in_the_lanes(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    driver = Driver(wave, torch.ones(4))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.fx.GraphModule, "recompile", interrupted)
        patch.setattr(torch.fx.Graph, "lint", interrupted)
        driver.widget.run()
    assert "interrupted" in driver.text
    assert [call.outcome for call in driver.widget.recording.calls] == ["error"]
    assert driver.run("will compile").outcome == "compile"
