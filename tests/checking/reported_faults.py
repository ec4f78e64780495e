"""Silent wrong results of torch 2.13 on a CPU, each written from the facts in one of its issues.

One with `warmup` goes wrong only after calls on those arguments.
"""

import torch
import torch.nn.functional as F

CASES = {}


def rand(*shape, seed=0, grad=False):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).requires_grad_(grad)


def case(issue, inputs, line, options=None, **extra):

    def register(fn):
        CASES[fn.__name__] = dict(
            issue=issue, fn=fn, inputs=inputs, options=options or {}, line=line, **extra
        )
        return fn

    return register


@case(197739, lambda: (rand(5, 7),), "best = shifted.argmin()")
def argmin_of_transpose(cost):
    turned = cost.t()
    shifted = turned + 2.0
    best = shifted.argmin()
    rank = best + 1
    return rank


@case(197829, lambda: (rand(6, 8),), "history[1:] = older")
def shift_rows(history):
    head = history[:-1]
    older = head.clone()
    history[1:] = older
    total = history.sum(1)
    return total


@case(198131, lambda: (torch.zeros(4, 5), rand(4, 5)), "backup[0:, :] = state[0:, :]")
def backup_then_step(backup, state):
    step = state.cos()
    backup[0:, :] = state[0:, :]
    state.add_(step)
    size = step.abs()
    return size


@case(
    198094,
    lambda: (rand(5, 4), rand(2, 4, seed=1)),
    "merged = torch.slice_scatter(buffer, patch, 0, 2, 4)",
)
def scatter_then_clear(buffer, patch):
    patch = patch * 3
    merged = torch.slice_scatter(buffer, patch, 0, 2, 4)
    buffer.zero_()
    peak = patch.amax()
    return (merged, peak)


@case(
    198270, lambda: (rand(6, 8), torch.tensor([0, 2, 5]), rand(3, 8, seed=1)), "table.add_(mirror)"
)
def put_then_mirror(table, rows, values):
    values = values + 1
    table[rows] = values
    mirror = table.flip(0)
    table.add_(mirror)
    peak = values.amax()
    return peak


@case(
    195422,
    lambda: (rand(3, 4), rand(3, 4, seed=1)),
    "kept = F.dropout(hidden, 0.2, training=False)",
)
def write_through_dropout(hidden, update):
    update = update.tanh()
    kept = F.dropout(hidden, 0.2, training=False)
    kept.add_(update)
    total = kept.sum(0)
    return total


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


def rounded_total(x):
    return RoundThrough.apply(x).sum()


@case(
    193279,
    lambda: (rand(6),),
    "slope = torch.func.grad(rounded_total)(h)",
    options={"backend": "aot_eager"},
)
def func_grad_custom_backward(x):
    h = x * 4
    slope = torch.func.grad(rounded_total)(h)
    stepped = x - slope
    return stepped


@case(
    197889,
    lambda: (rand(4, 8) / 10, 9.0),
    "normed = F.rms_norm(scaled, (8,), eps=eps)",
    warmup=lambda: [(rand(4, 8), 0.1), (rand(4, 8), 0.2)],
)
def stale_eps(x, level):
    scaled = x * level
    eps = level + 0.5
    normed = F.rms_norm(scaled, (8,), eps=eps)
    out = normed + 1
    return out


def overlapping():
    base = rand(10)
    return (base[:6], base[3:9])


@case(
    139789,
    overlapping,
    "left.add_(step)",
    options={"backend": "aot_eager"},
    warmup=lambda: [(rand(6), rand(6, seed=1))],
)
def overlap_on_second_call(left, right):
    step = left.exp()
    left.add_(step)
    out = left * right
    return out


@case(196467, lambda: (rand(3, 5),), "blank = torch.Tensor(size)", options={"backend": "eager"})
def size_taken_as_data(x):
    size = x.size()
    blank = torch.Tensor(size)
    blank.fill_(2.0)
    out = blank + x.mean()
    return out


@case(
    198119, lambda: (rand(1, 2, 6, 6, grad=True),), "pooled = F.avg_pool2d(h, 3, 2, ceil_mode=True)"
)
def ceil_pool_grad(image):
    h = image * 2
    pooled = F.avg_pool2d(h, 3, 2, ceil_mode=True)
    out = pooled + 1
    return out


@case(
    197888,
    lambda: (
        rand(1, 3, 4, 6, 6).contiguous(memory_format=torch.channels_last_3d).requires_grad_(),
    ),
    "pooled = F.adaptive_max_pool3d(h, (2, 2, 3))",
)
def channels_last_pool_grad(volume):
    h = volume * 2
    pooled = F.adaptive_max_pool3d(h, (2, 2, 3))
    out = pooled.square()
    return out


@case(
    195451,
    lambda: (rand(5, 4), rand(2, 4, seed=1)),
    "fresh = torch.slice_scatter(weights, patch, 0, 1, 3)",
)
def copy_back_alias(weights, patch):
    patch = patch * 3
    fresh = torch.slice_scatter(weights, patch, 0, 1, 3)
    weights.copy_(fresh)
    peak = patch.amax()
    return (fresh, peak)


@case(197089, lambda: (rand(4, 32) * 1e25,), "spread = h.std(1)")
def std_overflows(x):
    h = x * 2
    spread = h.std(1)
    level = spread.log()
    return level
