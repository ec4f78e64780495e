"""Each Op inside a fused node keeps its own line, also beside another Op of the same name."""

import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import inspector


@pytest.mark.parametrize("mode", ["NUMBA", Mode("py", "fast_run")], ids=["numba", "python"])
@pytest.mark.parametrize("end", [pt.sum, pt.cos])
def test_ops_of_one_name_are_told_apart_by_what_they_read(mode, end):
    x, y = pt.dvector("x"), pt.dvector("y")
    with inspector.record() as rec:
        first = pt.tanh(x)
        second = pt.tanh(y)
        third = pt.tanh(first * second)
        pytensor.function([x, y], end(third), mode=mode)
    compilation = rec.compilations[0]
    fused = [each for each in compilation.stages["rewritten"].nodes if each.op == "Tanh"]
    assert all(each.module for each in fused)
    assert sorted(each.location.code.split()[0] for each in fused) == ["first", "second", "third"]
    for each in fused:
        (written,) = compilation.related("rewritten", each.name)["pytensor"]
        assert written.location == each.location
