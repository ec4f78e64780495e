"""Scan, with its taps and its gradients, as a Python loop over the generated step."""

from collections.abc import Iterator
from typing import Any

import torch

from inspector.pytensor.graphs import Apply
from inspector.pytensor.torch.conversions.base import (
    Functor,
    Linking,
    converts,
    dtype_of,
    number,
    results,
)
from inspector.pytensor.torch.conversions.elementwise import MOST_UNROLLED


def _lengths(node: Apply) -> Iterator[int]:
    """The number of steps, and how many values to keep of each output that is not fed back."""
    return iter([0, *node.op.outer_nitsot(list(range(len(node.inputs))))])


@converts("Scan", reads=_lengths)
def scan(op: Any, node: Apply, linking: Linking) -> Functor:
    info, places, step = op.info, list(range(len(node.inputs))), linking.inner(op.fgraph)
    sequences, fixed = list(op.outer_seqs(places)), list(op.outer_non_seqs(places))
    # A buffer is read and written at several offsets, as a gradient's is. A history only grows.
    buffers, carried = list(op.outer_mitmot(places)), list(op.outer_untraced_sit_sot(places))
    histories = [*op.outer_mitsot(places), *op.outer_sitsot(places)]
    lengths, stops = list(op.outer_nitsot(places)), bool(info.as_while)
    taps = [list(map(int, each)) for each in (*info.mit_sot_in_slices, *info.sit_sot_in_slices)]
    lows = [int(min(each)) for each in info.mit_mot_in_slices]
    reads = [[int(t) - lows[n] for t in each] for n, each in enumerate(info.mit_mot_in_slices)]
    writes = [[int(t) - lows[n] for t in each] for n, each in enumerate(info.mit_mot_out_slices)]
    first_history = sum(map(len, writes))
    first_carried = first_history + len(histories) + len(lengths)
    outputs = node.outputs[len(buffers) + len(histories) :][: len(lengths)]
    empties, device = [([0] * v.type.ndim, dtype_of(v)) for v in outputs], linking.device

    def loop(count: int, operands: Any) -> Any:
        rows = [list(operands[n].unbind()) for n in buffers]
        pasts = [list(operands[n][: -min(taps[k])].unbind()) for k, n in enumerate(histories)]
        made: list[list[Any]] = [[] for _ in lengths]
        state, skipped = [operands[n] for n in carried], 0
        for index in range(count):
            found = step(
                *[operands[n][index] for n in sequences],
                *[row[index + tap] for k, row in enumerate(rows) for tap in reads[k]],
                *[past[tap] for k, past in enumerate(pasts) for tap in taps[k]],
                *state,
                *[operands[n] for n in fixed],
            )
            targets = [(row, index + tap) for k, row in enumerate(rows) for tap in writes[k]]
            for k, (row, place) in enumerate(targets):
                row[place] = found[k]
            for k, kept in enumerate([*pasts, *made]):
                kept.append(found[first_history + k])
            state = list(found[first_carried:][: len(carried)])
            if stops and found[-1]:
                skipped = count - index - 1
                break
        given = [operands[n] for n in buffers + histories]
        likes = given + [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in empties]
        sizes = [each.shape[0] for each in given] + [number(operands[n]) for n in lengths]
        traces = enumerate([*rows, *pasts, *made])
        return [_stored(each, sizes[k], skipped, likes[k]) for k, each in traces] + state

    # The step is still compiled, once, as a graph of its own.
    outside = torch.compiler.disable(loop, recursive=False)

    def run(*operands: Any) -> Any:
        count = number(operands[0])
        if count < 0:
            raise IndexError(f"Scan was asked to run for {count} steps")
        return results((outside if stops or count > MOST_UNROLLED else loop)(count, operands))

    return run


def _stored(values: list[Any], length: int, skipped: int, like: Any) -> Any:
    """Rewrites shorten a buffer to the last values that are used. Steps not taken leave it."""
    if not values:
        return like.clone()
    if len(values) < length:
        values = (values + [torch.zeros_like(values[0])] * (length - len(values)))[
            : length - skipped
        ]
    kept = values[max(len(values) - length, 0) :]
    return (torch.stack(kept) if kept else values[0].unsqueeze(0)[:0]).to(like.dtype)
