import pytest

TESTS = """
import pytest, torch

pytestmark = pytest.mark.compile_budget(breaks=0)

def resize():
    compiled = torch.compile(eval("lambda batch: batch * 2"), backend="eager", dynamic=False)
    for size in (2, 2, 3):
        compiled(torch.ones(size))

# First, so that it fails in a process that has not yet imported dynamo.
@pytest.mark.compile_budget(recompiles=0)
def test_recompiles():
    resize()

@pytest.mark.compile_budget(recompiles=1)
def test_within(compile_recording):
    resize()
    assert [call.outcome for call in compile_recording.calls] == ["compile", "hit", "recompile"]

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
@pytest.mark.portable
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
    result.stdout.no_fnmatch_line("DEBUG *torch.__trace*")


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


WARM = """
import pytest, torch

def noisy(x):
    x = x + 1
    print("here")
    return x * 2

def looping(x):
    for _ in range(2):
        x = helper(x)
        print("here")
    return x

def helper(x):
    return x + 1

def late(x):
    if len(x) == 3:
        for _ in range(2):
            print("here")
    return x + 1

def whole(x):
    return x * 3

noisy, looping, late, whole = (
    torch.compile(each, backend="eager", dynamic=False) for each in (noisy, looping, late, whole)
)

def test_first():
    for size in (2, 3):
        noisy(torch.ones(size)), looping(torch.ones(size)), late(torch.ones(size))
    whole(torch.ones(2))

@pytest.mark.compile_budget(breaks=0)
@pytest.mark.parametrize("fn", [noisy, looping, late])
def test_breaks(fn):
    fn(torch.ones(3))

@pytest.mark.compile_budget(breaks=0, recompiles=0)
def test_whole(compile_recording):
    whole(torch.ones(2))
    assert compile_recording.calls[0].outcome == "hit"

@pytest.mark.compile_budget(breaks=1, recompiles=0)
def test_known_sizes():
    noisy(torch.ones(2)), noisy(torch.ones(3))

@pytest.mark.compile_budget(breaks=1, recompiles=0)
def test_new_size():
    noisy(torch.ones(4))

def test_last(compile_recording):
    noisy(torch.ones(2)), noisy(torch.ones(3))
    assert [call.outcome for call in compile_recording.calls] == ["hit", "hit"]
"""


@pytest.mark.slow
@pytest.mark.portable
def test_what_an_earlier_test_compiled_hides_no_break_and_no_recompile(pytester):
    pytester.makepyfile(WARM)
    result = pytester.runpytest_subprocess("-rf")
    result.assert_outcomes(passed=4, failed=4)
    failed = ["breaks?noisy?", "breaks?looping?", "breaks?late?", "new_size"]
    result.stdout.fnmatch_lines([f"FAILED *::test_{name}*" for name in failed])
    result.stdout.fnmatch_lines(["*dimension 0 of x went from ? to 4*"])
