"""A specialization is right for every call that its key lets through."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import clear_caches
from torch.testing import assert_close

import inspector

pytestmark = pytest.mark.filterwarnings("ignore:.* is specialized again")

# Each keeps a matrix a matrix. Most do different things below and above the size `n`.
STEPS = [
    lambda x, n: x[:n],
    lambda x, n: x[:, -n:],
    lambda x, n: x[::n],
    lambda x, n: x.split(n)[-1],
    lambda x, n: x.chunk(n, 1)[0],
    lambda x, n: F.adaptive_avg_pool1d(x.double(), n),
    lambda x, n: F.pad(x, (n, 0))[:, : 2 * n],
    lambda x, n: x.roll(n, 0),
    lambda x, n: x.flatten()[: n * n, None],
    lambda x, n: x.t().cumsum(0),
    lambda x, n: torch.cat([x, x[:n] * 2]),
    lambda x, n: x * torch.tensor([n, 1, 2]).sum(),
]


def random_program(rng):
    """Short, since one step that spells out a size gives each shape a graph of its own."""
    steps = [(rng.choice(STEPS), rng.randint(3, 7)) for _ in range(rng.randint(1, 2))]
    ending = rng.choice([torch.sum, torch.neg])

    def program(x):
        for step, n in steps:
            x = step(x, n)
        return ending(x)

    return program


def random_input(rng, rows, columns):
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.int64])
    base = (torch.rand(2 * rows + 1, 2 * columns) * 20).to(dtype)
    corner = base[:rows, :columns]
    layouts = [corner.clone(), corner.clone(), corner.t().contiguous().t(), base[1::2, ::2]]
    return rng.choice(layouts)


@pytest.fixture(scope="module")
def empty_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        clear_caches()
        yield
    clear_caches()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
@pytest.mark.portable
def test_random_programs_on_a_cold_and_a_warm_disk_cache(seed, empty_disk_cache):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    program = random_program(rng)
    # Inputs that differ in shape alone are the ones that could share a cached kernel.
    inputs = [torch.rand(shape) for shape in rng.sample([(2, 3), (9, 12), (13, 4)], 3)]
    inputs.append(random_input(rng, rng.randint(1, 12), rng.randint(1, 12)))
    for state, order in (("miss", inputs), ("hit", inputs[::-1])):
        clear_caches()
        jitted = inspector.jit(program)
        with inspector.record() as rec:
            for x in order:
                assert_close(jitted(x), program(x))
        assert state in {each.disk_cache for each in rec.compilations}
    assert {each.disk_cache for each in rec.compilations} == {"hit"}


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(10, 100, 4), (4, 100, 10)])
def test_a_slice_never_reads_past_the_end(sizes, empty_disk_cache):
    jitted = inspector.jit(lambda x: x[:10].sum())
    assert [jitted(torch.ones(size)).item() for size in sizes] == [min(n, 10) for n in sizes]


LINE = torch.arange(40.0)
WINDOW = LINE[5:13]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + x.storage_offset(),
        lambda x: x.as_strided((2,), (1,), 3) * 2,
        lambda x: x + WINDOW[1:].storage_offset(),
    ],
)
def test_code_that_depends_on_where_a_tensor_starts(fn):
    jitted = inspector.jit(fn)
    for start in (2, 0, 2, 7):
        x = LINE[start : start + 8]
        assert_close(jitted(x), fn(x))
    (cause,) = inspector.would_recompile(jitted, LINE[9:17])
    assert str(cause) == "the storage offset of x went from 7 to 9"


def test_other_code_serves_every_storage_offset():
    jitted = inspector.jit(lambda x: x[1:] * 2, backend="aot_eager")
    jitted(LINE[:8])
    assert inspector.would_recompile(jitted, LINE[3:11]) == []


def test_a_size_that_depends_on_data_is_checked():
    jitted = inspector.jit(lambda x: x[x > 2][1] * 2)
    assert jitted(LINE[:6]) == 8
    with pytest.raises((IndexError, RuntimeError)):
        jitted(torch.zeros(6))


@pytest.mark.slow
@pytest.mark.parametrize("decompose", [False, True])
def test_a_condition_that_the_trace_assumed_is_checked(decompose):
    def bounded(x):
        count = x.sum().long().item()
        torch._check(count <= 6)
        return x * 2 if count < 10 else x * 3

    jitted = inspector.jit(bounded, decompose=decompose)
    assert jitted(torch.ones(6)).tolist() == [2] * 6
    with pytest.raises(RuntimeError):
        jitted(torch.full((6,), 2.0))
