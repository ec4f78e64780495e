"""Gives all ranks of a job the same calls to replay, and the same edits to try."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from inspector.fixing.candidates import Borrowed, Candidate, Key
from inspector.fixing.changes import Change, Dynamic
from inspector.fixing.source import Project
from inspector.rerun import lockstep
from inspector.rerun.capture import Capture, CapturedCall

Variants = list[tuple[Key, Candidate, Project]]


def align(capture: Capture) -> None:
    """Where only another rank kept a call, such as one that recompiled there, a twin stands in."""
    if not lockstep.is_joined():
        return
    kept = {(each.function, each.number[1]): (each.number[0], each.count) for each in capture.calls}
    totals = dict.fromkeys((each.function for each in capture.calls), 0)
    for call in capture.calls:
        totals[call.function] += call.count
    ranks = lockstep.gathered((kept, totals, capture.refused), "the end of the program")
    capture.refused = {name: why for _, _, each in ranks[::-1] for name, why in each.items()}
    for name in sorted({name for _, each, _ in ranks for name in each}):
        counts = [each.get(name, 0) for _, each, _ in ranks]
        if odd := next((rank for rank, count in enumerate(counts) if count != counts[0]), 0):
            why = f"its call count is {counts[0]:,} on rank 0 and {counts[odd]:,} on rank {odd}"
            capture.refused.setdefault(name, why)
    order = {slot: at for each, _, _ in ranks[::-1] for slot, (at, _) in each.items()}
    calls = []
    for slot in sorted(order, key=lambda slot: (order[slot], slot)):
        if slot[0] not in capture.refused:
            own = [each for each in capture.calls if each.function == slot[0]]
            twin = [own[0], *(each for each in own if each.number[1] <= slot[1])][-1]
            # The counts choose the calls to time, so all take the first rank's.
            calls.append(replace(twin, count=ranks[0][0].get(slot, (0, 0))[1]))
    capture.calls = calls
    for call in calls:
        modes = call.settings.has_grad, call.has_backward, call.has_raised
        if len(set(lockstep.gathered(modes))) > 1:
            why = "the ranks do not call it in the same way"
            capture.refused.setdefault(call.function, why)


@dataclass(frozen=True)
class _Offer:
    """An edit as another process can take it."""

    key: Key
    candidate: Candidate
    #: The files that it changes, before and after.
    texts: dict[str, tuple[bytes, bytes]]
    #: A `Dynamic` here holds the indices of calls, since an `id` is of one process.
    changes: tuple[Change, ...]


def pooled(own: Variants, base: Project, calls: Sequence[CapturedCall]) -> Variants:
    """The edits of `base` that any rank proposes, if every rank has the files that they change."""
    if not lockstep.is_joined():
        return own
    backends = list(enumerate(id(each.backend) for each in calls))
    mine = [_offer(*each, base, [pair[::-1] for pair in backends]) for each in own]
    edits = {_outcome(offer): each[1].edit for offer, each in zip(mine, own, strict=True)}
    offers: dict[object, _Offer] = {}
    for offered in lockstep.gathered(mine, "a choice of edits"):
        for offer in offered:
            offers.setdefault(_outcome(offer), offer)
    fitting = (
        offer
        for offer in offers.values()
        if all(base.texts.get(file) == old for file, (old, _) in offer.texts.items())
    )
    variants = []
    for offer in lockstep.common(fitting, _outcome):
        texts = {**base.texts, **{file: new for file, (_, new) in offer.texts.items()}}
        changes = *base.changes, *_translated(offer.changes, backends)
        # A rank that proposed it too vets it with its own.
        edit = edits.get(_outcome(offer), offer.candidate.edit)
        project = replace(base, texts=texts, changes=changes)
        variants.append((offer.key, replace(offer.candidate, edit=edit), project))
    return variants


def _offer(
    key: Key, candidate: Candidate, edited: Project, base: Project, indices: list[tuple[int, int]]
) -> _Offer:
    edit = candidate.edit
    return _Offer(
        key,
        replace(candidate, edit=Borrowed(str(edit), edit.data, edit.may_change_results)),
        {
            file: (old, new)
            for file, old in base.texts.items()
            if (new := edited.texts[file]) != old
        },
        tuple(_translated(edited.changes[len(base.changes) :], indices)),
    )


def _outcome(offer: _Offer) -> tuple[object, ...]:
    return tuple(sorted(offer.texts.items()))


def _translated(changes: Iterable[Change], pairs: list[tuple[int, int]]) -> Iterable[Change]:
    for change in changes:
        if isinstance(change, Dynamic):
            yield Dynamic(frozenset(new for old, new in pairs if old in change.backends))
        else:
            yield change
