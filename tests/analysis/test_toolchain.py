"""What the machine lacks is one finding."""

import json
import os
import shutil

import pytest
import torch

import inspector

PROGRAM = """
import torch
torch._dynamo.config.suppress_errors = True
for fn in (lambda x: x.sin() + 1, lambda x: x.cos() + 1):
    torch.compile(fn)(torch.ones(3))
"""
WITHOUT_HEADERS = """#!/bin/sh
for each; do
  shift
  case $each in -I*include/python*|-I*/Include) ;; *) set -- "$@" "$each";; esac
done
exec {} "$@"
"""


def the_finding(command, tmp_path, **variables):
    (tmp_path / "main.py").write_text(PROGRAM)
    cold = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command("run", "main.py", env=os.environ | cold | variables)
    (finding,) = json.loads(command("show", "main.inspector", "--json").stdout)["findings"]
    assert finding["kind"] == "toolchain"
    return finding["message"], finding["fix"]


@pytest.mark.slow
@pytest.mark.portable
def test_no_compiler(command, tmp_path):
    message, fix = the_finding(command, tmp_path, CXX="absent-g++")
    assert "no working C++ compiler" in message and "absent-g++" in message and "CXX" in fix


@pytest.mark.slow
@pytest.mark.portable
def test_no_python_headers(command, tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(WITHOUT_HEADERS.format(shutil.which("g++")))
    compiler.chmod(0o755)
    message, fix = the_finding(command, tmp_path, CXX=str(compiler), TORCHINDUCTOR_VEC_ISA_OK="1")
    assert "`Python.h`" in message and "python3-dev" in fix


@pytest.mark.slow
def test_a_cache_that_cannot_be_made(command, tmp_path):
    folder = str(tmp_path / "main.py" / "cache")
    message, fix = the_finding(command, tmp_path, TORCHINDUCTOR_CACHE_DIR=folder)
    assert "cannot be written" in message and folder in message and "CACHE_DIR" in fix


def test_no_triton_in_torchs_own_words():
    from torch._inductor.exc import TritonMissing

    def backend(graph, inputs):
        raise TritonMissing(None)

    with inspector.record() as rec, pytest.raises(Exception, match="triton"):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    (finding,) = rec.findings
    assert finding.kind == "toolchain" and "no working Triton" in finding.message


def test_the_programs_own_missing_file_is_no_fault_of_the_toolchain(tmp_path):
    with pytest.raises(OSError), inspector.record() as rec:
        (tmp_path / "absent").read_text()
    assert not rec.findings
