"""Why the disk cache missed, between real processes and within one."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch

import inspector
from inspector.dynamo import disk_cache

PROGRAM = """
import sys, torch
def wave(signal):
    return signal.sin() + 1
torch.compile(wave, options={"pattern_matcher": sys.argv[1] == "on"})(torch.ones(4))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Only the graphs' caches are empty, so that no C++ is built twice."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import FxGraphCache

    for kind in (FxGraphCache, AOTAutogradCache):
        folder = str(tmp_path / kind.__name__)
        monkeypatch.setattr(kind, "_get_tmp_dir", staticmethod(lambda folder=folder: folder))
    return tmp_path / "FxGraphCache"


def wave(signal):
    return signal.sin() + 1


def misses(fn=wave, size=4, **options):
    torch._dynamo.reset()
    with inspector.record() as rec:
        torch.compile(fn, options=options)(torch.ones(size))
    return [each for each in rec.findings if each.kind == "disk_cache_miss"]


def as_if_from_an_earlier_process(cache):
    for path in cache.glob("*/*/*"):
        os.utime(path, (disk_cache._BEGAN - 10,) * 2)


@pytest.mark.slow
@pytest.mark.portable
def test_an_option_changed_between_processes_is_named_by_the_finding_and_by_diff(command, tmp_path):
    (tmp_path / "train.py").write_text(
        PROGRAM.replace("+ 1", f"+ 1  # {tmp_path.name}{os.getpid()}")
    )
    env = os.environ | {"TORCH_COMPILE_CACHE_KEY_TAG": str(tmp_path)}
    subprocess.run([sys.executable, "train.py", "on"], cwd=tmp_path, env=env, check=True)
    for name, option in (("a", "on"), ("b", "off"), ("c", "off")):
        assert not command("run", "-o", f"{name}.inspector", "train.py", option, env=env).returncode
    found = {n: json.loads(command("show", f"{n}.inspector", "--json").stdout) for n in "abc"}
    assert not found["a"]["findings"] and not found["c"]["findings"]
    (finding,) = found["b"]["findings"]
    told = "`inductor.pattern_matcher` went from `True` to `False`"
    assert finding["kind"] == "disk_cache_miss" and told in finding["message"]
    changed, alike = (command("diff", f"{a}.inspector", f"{b}.inspector") for a, b in ("ab", "bc"))
    assert changed.stdout.splitlines()[1].strip() == f"{told}." and changed.returncode == 0
    assert alike.stdout.startswith("The runs are alike")


@pytest.mark.slow
def test_a_first_compile_and_a_hit_are_no_finding_but_a_changed_option_is(cache):
    def other(values):
        return values.sin() + 1

    assert not misses() and not misses() and not misses(other, epilogue_fusion=False)
    (finding,) = misses(pattern_matcher=False)
    assert finding.message.endswith("`inductor.pattern_matcher` went from `True` to `False`.")
    assert finding.location.code == "def wave(signal):"


@pytest.mark.slow
def test_another_input_is_named_and_the_advice_ends_the_misses(cache):
    assert not misses() and not misses(size=5)
    as_if_from_an_earlier_process(cache)
    (finding,) = misses(size=6)
    assert "the shape of `signal` went from `[" in finding.message and "to `[6]`" in finding.message
    assert "mark_dynamic" in finding.fix
    for size in (7, 8):
        torch._dynamo.reset()
        torch._dynamo.mark_dynamic(signal := torch.ones(size), 0)
        with inspector.record() as rec:
            torch.compile(wave)(signal)
    assert rec.compilations[0].disk_cache == "hit" and not rec.findings


@pytest.mark.slow
def test_an_edited_line_is_a_changed_graph(cache, tmp_path):
    def defined(op):
        source = f"def step(x):\n    return x.{op}() + 1\n"
        exec(compile(source, str(tmp_path / "model.py"), "exec"), namespace := {})
        return namespace["step"]

    assert not misses(defined("sin"))
    as_if_from_an_earlier_process(cache)
    (finding,) = misses(defined("cos"))
    assert finding.message.endswith("the graph changed.") and not finding.is_untried
    as_if_from_an_earlier_process(cache)
    (finding,) = misses(defined("tan"), size=5)
    assert finding.message.endswith("from `[4]` to `[5]` and the graph changed.")
    assert "mark_dynamic" not in finding.fix


@pytest.mark.slow
def test_sizes_written_into_a_graph_are_no_change_of_the_graph(cache):
    def centred(x):
        return x.reshape(2, -1) - x.sum() / len(x)

    assert not misses(centred)
    as_if_from_an_earlier_process(cache)
    (finding,) = misses(centred, size=6)
    assert finding.message.endswith("the shape of `x` went from `[4]` to `[6]`.")


@pytest.mark.slow
def test_pytensor_functions_that_share_only_the_linkers_lines_are_not_compared(cache):
    def linked(op, size):
        torch._dynamo.reset()
        v = pt.dvector("v")
        with inspector.record() as rec:
            pytensor.function([v], op(v).sum(), mode="PYTORCH")(np.ones(size))
        as_if_from_an_earlier_process(cache)
        return [each.message for each in rec.findings]

    assert not linked(pt.tanh, 2)
    assert not linked(pt.cos, 2) and not linked(pt.sin, 3)
    (message,) = linked(pt.sin, 5)
    assert message.endswith("the shape of `v` went from `[3]` to `[5]`.")


def test_another_build_of_torch(cache, monkeypatch):
    assert not misses()
    monkeypatch.setattr("torch._inductor.codecache.torch_key", lambda: b"another")
    with torch._functorch.config.patch(enable_autograd_cache=False):
        (finding,) = misses()
    assert finding.message.endswith("the build of torch changed.")


def test_a_damaged_entry_is_named_and_no_entry_is_ever_run(cache, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert not misses()
    (entry,) = cache.glob("*/*/*")
    planted = cache / "zz" / "zzz" / "planted"
    planted.parent.mkdir(parents=True)
    planted.write_bytes(pickle.dumps([Trap(), entry.read_bytes().decode(errors="replace")]))
    entry.write_bytes(entry.read_bytes()[:-100])
    (finding,) = misses()
    assert "is damaged" in finding.message and finding.fix == f"Delete `{entry}`."
    assert not Path(tmp_path / "ran").exists()


def test_a_bypass_gives_its_reason_and_the_advice_ends_it(cache):
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph):
            pass

        def uuid(self):
            return "1"

    (finding,) = misses(post_grad_custom_post_pass=lambda graph: None)
    assert "bypasses the cache" in finding.message and "CustomGraphPass" in finding.fix
    assert not misses(post_grad_custom_post_pass=Pass())
    assert not misses(fx_graph_cache=False)
