import pytest
import torch
from reported_faults import CASES

import inspector

pytestmark = [
    pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="needs torch 2.13"),
    pytest.mark.slow,
]
#: Their graphs are sound. What is wrong is that they are taken from a cache.
NO_LINE = ("stale_eps", "overlap_on_second_call")


@pytest.mark.portable
@pytest.mark.parametrize("name", CASES)
def test_a_reported_fault_is_wrong_with_its_line_and_a_workaround(name):
    case = CASES[name]
    compiled = torch.compile(case["fn"], **case["options"])
    for args in [*case.get("warmup", list)(), case["inputs"]()]:
        compiled(*args)
    result = inspector.check(compiled, *case["inputs"]())
    assert result.verdict == "wrong" and result.workaround, result
    if name not in NO_LINE:
        told = [result.node.location.code, result.message, result.workaround]
        assert any(case["line"] in each for each in told), result
