import pytest

TESTS = """
import pytest, torch

pytestmark = pytest.mark.compile_budget(breaks=0)

def resize():
    compiled = torch.compile(eval("lambda batch: batch * 2"), backend="eager", dynamic=False)
    for size in (2, 2, 3):
        compiled(torch.ones(size))

@pytest.mark.compile_budget(recompiles=1)
def test_within(compile_recording):
    resize()
    assert [call.outcome for call in compile_recording.calls] == ["compile", "hit", "recompile"]

@pytest.mark.compile_budget(recompiles=0)
def test_recompiles():
    resize()

@pytest.mark.compile_budget(recompiles=0)
def test_breaks():
    def noisy(x):
        print("here")
        return x + 1
    torch.compile(noisy, backend="eager")(torch.ones(2))

@pytest.mark.compile_budget(recompiles=0)
def test_own_failure():
    resize()
    raise ValueError("its own")
"""


@pytest.mark.slow
def test_budgets_fail_with_their_causes(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            "compile budget exceeded: 1 recompile (budget 0)",
            "*dimension 0 of batch went from 2 to 3*",
            "compile budget exceeded: 1 graph break (budget 0)",
            '*print("here")*',
            "*ValueError: its own",
        ]
    )


@pytest.mark.portable
def test_a_misused_marker_is_named_and_an_unused_plugin_imports_nothing(pytester):
    pytester.makepyfile(
        """
        import sys, pytest

        def test_light():
            assert not {"torch", "pytensor", "traitlets", "inspector.model"} & set(sys.modules)

        @pytest.mark.compile_budget(recompile=1)
        def test_misspelt(): pass

        @pytest.mark.compile_budget(breaks=-1)
        def test_negative(): pass

        @pytest.mark.compile_budget(1)
        def test_positional(): pass
        """
    )
    result = pytester.runpytest_subprocess(
        "--strict-markers", "--disable-plugin-autoload", "-p", "inspector.pytest_plugin"
    )
    result.assert_outcomes(passed=1, errors=3)
    result.stdout.fnmatch_lines(["*no option 'recompile'*", "*not -1*", "*by keyword*"])
