"""What Triton built: from fixtures, from a simulation where Triton is installed, and on a GPU."""

import gzip
import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from triton_samples import RELEASES, cases, fixture_file, kernels, load

import inspector
from inspector.torch_trace.parsers import triton_code
from inspector.torch_trace.parsers.triton_code import parse_code

SCRIPT = Path(__file__).parents[2] / "scripts" / "make_triton_fixture.py"
FIXTURES = [pytest.param(each, marks=pytest.mark.portable) for each in RELEASES]
WITH_CODE = ["training", "warm", "earlier", "in_memory", "descent", "branch", "multi_kernel"]
WITH_CODE += ["twice", "users_kernel", "template", "workers", "descent_from_one", "refused"]


@pytest.fixture(scope="module", params=[*FIXTURES, "installed"])
def file(request, tmp_path_factory):
    if request.param != "installed":
        return fixture_file(request.param)
    if not (torch.version.cuda and find_spec("triton")):
        pytest.skip("needs torch's CUDA build with Triton, and no GPU")
    made = tmp_path_factory.mktemp("triton") / "cases.xz"
    done = subprocess.run([sys.executable, SCRIPT, "--to", made], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return made


@pytest.fixture
def launches(file, tmp_path):
    return lambda name: kernels(load(name, tmp_path, file))


def cited(build, level, pattern):
    """The text of the source lines that a level's matching lines come from."""
    source, code = build.at("triton").text.split("\n"), build.at(level)
    rows = zip(code.text.split("\n"), code.origins, strict=True)
    return {source[n - 1] for text, lines in rows if re.search(pattern, text) for n in lines}


def assert_stores_are_linked(build):
    stores = r"tt\.store|tt\.atomic|st\.global|atom\.global|red\.global"
    for level in ("ttir", "ttgir", "ptx"):
        lines = cited(build, level, stores)
        assert lines and all(re.search(r"tl\.(store|atomic_add)", each) for each in lines), level


@pytest.mark.parametrize("name", [*WITH_CODE, "by_default", "files_gone"])
def test_the_chosen_build_is_the_binary_that_was_launched(name, launches, file):
    builds = [node.kernel.build for node in launches(name) if node.kernel.build]
    told = [[each.registers, each.spills, each.shared_bytes] for each in builds]
    assert told and told == [figures for _, *figures in cases(file)[name]["launched"]]
    assert all(each.target == "sm_90" and each.threads == 32 * each.warps for each in builds)


@pytest.mark.parametrize("name", WITH_CODE)
def test_the_code_is_that_of_the_chosen_build_and_linked_to_its_source(name, launches):
    for kernel in (node.kernel for node in launches(name) if node.kernel.build):
        build = kernel.build
        assert [each.level for each in build.code] == ["triton", "ttir", "ttgir", "ptx"]
        assert f'"ttg.num-warps" = {build.warps} ' in build.at("ttgir").text
        assert f".reqntid {build.threads}" in build.at("ptx").text
        assert not any(each.code for each in kernel.builds if each is not build)
        assert_stores_are_linked(build)


def test_a_helper_is_linked_to_the_line_that_calls_it(launches):
    build = launches("training")[0].kernel.build
    for level, pattern in [("ttir", "tt.reduce"), ("ttgir", "tt.reduce"), ("ptx", r"shfl\.sync")]:
        (line,) = cited(build, level, pattern)
        assert "tl.sum(" in line
    (line,) = cited(build, "ptx", r"ex2\.approx")
    assert ".exp(" in line
    # These stand in inline assembly, whose later lines LLVM takes for later lines of the source.
    assert all("tl.load(" in each for each in cited(build, "ptx", r"createpolicy|ld\.global\.L1"))


def test_the_autotuners_losers_are_listed_and_the_backward_has_its_own(launches):
    forward, *backward = launches("training")
    assert [each.is_chosen for each in forward.kernel.builds] == [False, True]
    assert forward.kernel.choice == "XBLOCK=8, num_warps=2, num_stages=1"
    assert forward.kernel.build.spills > 0  # The slow path of `sin` has an array.
    assert any("cos(" in node.kernel.build.at("triton").text for node in backward)


def test_a_binary_that_was_never_loaded_has_no_registers(launches):
    refused, loaded = launches("refused")[0].kernel.builds
    assert (refused.is_chosen, refused.registers, refused.spills) == (False, None, None)
    assert refused.shared_bytes == 0 and loaded.is_chosen


@pytest.mark.parametrize("name", ["descent", "descent_from_one"])
def test_a_search_ends_at_settings_that_were_not_compiled_at_first(name, launches):
    (node,) = launches(name)
    assert node.kernel.build.warps == 2 and "num_warps=2" in node.kernel.choice
    assert node.kernel.builds[0].warps != 2 and not node.kernel.builds[0].is_chosen


def test_a_kernel_that_never_ran_has_candidates_and_no_choice(launches):
    (node,) = (each for each in launches("branch") if "tanh" in each.op)
    assert node.kernel.build is None and len(node.kernel.builds) == 2
    assert all(each.registers and not each.code for each in node.kernel.builds)


def test_a_multi_kernel_a_template_and_a_users_kernel(launches):
    (multi,), (template,), (users,) = map(launches, ["multi_kernel", "template", "users_kernel"])
    assert multi.kernel.build.name == multi.kernel.variants[1]
    assert {each.name for each in multi.kernel.builds} == set(multi.kernel.variants)
    assert template.kernel.build.settings["BLOCK_M"] and template.kernel.build.shared_bytes
    assert all("tl.dot(" in each for each in cited(template.kernel.build, "ttir", r"tt\.dot"))
    assert users.kernel.build.launch_settings.items() >= {"BLOCK": 64, "num_warps": 2}.items()


def test_code_is_kept_only_under_passes_and_where_its_files_are(launches):
    assert launches("by_default")[0].kernel.build.code == ()
    gone = launches("files_gone")[0].kernel.build
    assert gone.at("ptx") is None and gone.at("triton") and gone.registers
    with pytest.raises(KeyError, match="ttgir"):
        gone.at("sass")


def test_recording_loads_and_launches_nothing_and_keeps_the_cache_key(file, tmp_path):
    plain, recorded = (cases(file)[name] for name in ("unrecorded", "by_default"))
    assert (plain["loaded"], plain["launched"]) == (recorded["loaded"], recorded["launched"])
    assert load("warm", tmp_path, file).compilations[0].disk_cache == "hit"


def test_no_path_and_no_debug_information_is_kept(file):
    codes = cases(file)["training"]["recording"]["codes"]
    text = "\n".join(each["text"] for each in codes)
    assert "assertFile_0" in text and "= {47, " not in text
    assert not re.search(r"\.py\b|/\w+/\w+|loc\(|\.loc\s|\.debug_|\.file\s", text)


def test_a_file_holds_the_code_once_for_all_launches(tmp_path, facts):
    rec = load("twice", tmp_path)
    rec.save(tmp_path / "again")
    assert len(json.loads(gzip.decompress((tmp_path / "again").read_bytes()))["codes"]) == 4
    again = inspector.load(tmp_path / "again")
    assert facts(again) == facts(rec) and all(node.kernel.build.code for node in kernels(again))


def test_the_parser_on_tritons_own_files(file, launches, monkeypatch):
    source = launches("training")[0].kernel.build.at("triton")
    texts = cases(file)["training"]["files"] | {"triton": source.text}
    build = inspector.model.Build("", code=parse_code(texts))
    assert_stores_are_linked(build)
    assert all("tl.load(" in each for each in cited(build, "ptx", r"createpolicy|ld\.global\.L1"))
    assert ".py" not in "".join(each.text for each in build.code)
    assert len(build.at("ptx").text) < len(texts["ptx"]) / 2
    # Without the IR, nothing says where the kernel stood in its file.
    assert not any(parse_code({"triton": source.text, "ptx": texts["ptx"]})[1].origins)
    for end in range(0, len(texts["ttir"]), 997):
        parse_code({level: text[:end] for level, text in texts.items()})
    monkeypatch.setattr(triton_code, "MOST_LINES", 10)
    cut = parse_code(texts)[-1]
    assert len(cut.origins) == 10 == len(build.at("ptx").origins) - cut.left_out


TTIR = """#loc = loc("/cache/k.py":10:0)
module {
  tt.func public @k(%a: i32 loc("a"(#loc))) {
    tt.print " loc(1) " : i32 loc(fused[#loc1, "/cache/k.py":12:4])
    %0 = tt.extern_elementwise %a {libpath = "/home/me/lib.bc"} loc(#loc2)
  } loc(#loc)
} loc(#loc)
#loc1 = loc("/cache/k.py":11:4)
#loc2 = loc(callsite("/lib/helper.py":12:0 at #loc1))
"""
PTX = """\t.loc\t1 11 4
\t.loc\t2 5 0, function_name $L__info_string0, inlined_at 1 11 4
\t.loc\t2 9 0, function_name $L__info_string0, inlined_at 2 5 0
\tfirst;
\t.loc\t2 8 0, function_name $L__info_string0, inlined_at 2 5 0
\tstill_first;
\t.loc\t1 12 4
\t.loc\t2 5 0, function_name $L__info_string0, inlined_at 1 12 4
\t.loc\t2 9 0, function_name $L__info_string0, inlined_at 2 5 0
\tsecond;
\t.loc\t2 8 0, function_name $L__info_string0, inlined_at 2 5 0
\teither;
\t.file\t1 "/cache/k.py"
\t.file\t2 "/lib/helper.py"
"""


def test_joined_lines_strings_and_a_helper_that_is_called_twice():
    _, ttir, ptx = parse_code({"triton": "def k(a):\n  one\n  two\n", "ttir": TTIR, "ptx": PTX})
    assert ttir.origins == ((1,), (1,), (2, 3), (2,), (1,), (1,))
    assert '" loc(1) " : i32\n' in ttir.text and "/home" not in ttir.text
    assert dict(zip(ptx.text.split(), ptx.origins, strict=True)) == {
        "first;": (2,),
        "still_first;": (2,),
        "second;": (3,),
        "either;": (),
    }


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"coordinate_descent_tuning": True}])
@pytest.mark.parametrize("run", ["cold", "warm"])
def test_on_a_gpu(run, options):
    x = torch.ones(256, 512, device="cuda", requires_grad=True)
    with inspector.record(passes=True) as rec:
        torch.compile(lambda x: x.sin().softmax(1), options=options)(x).sum().backward()
    assert len(kernels(rec)) >= 2 and not rec.notes
    for build in (node.kernel.build for node in kernels(rec)):
        assert 0 < build.registers <= 255 and build.spills >= 0 and build.shared_bytes >= 0
        if torch.version.cuda:
            assert build.target == "sm_{}{}".format(*torch.cuda.get_device_capability())
            assert f".reqntid {build.threads}" in build.at("ptx").text
            assert_stores_are_linked(build)
