"""The journals of several processes as one, with a lane for each rank."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from inspector.analysis.findings.ranks import ranks_text
from inspector.model import Call, CallLog, Journal
from inspector.storage.ranks import as_rank


def merge(parts: list[Journal]) -> Journal:
    """Takes the parts over. Each says its rank, if it has one, in its environment."""
    if len(parts) == 1:
        return parts[0]
    ranked = [(as_rank(part.environment.get("rank", "")), part) for part in parts]
    ranked.sort(key=lambda pair: (pair[0] is None, pair[0] or 0))
    ranks = Counter(rank for rank, _ in ranked if rank is not None)
    whole = Journal(origin=parts[0].origin, passes=any(each.passes for each in parts))
    runs: list[Call] = []
    starts = []
    taken: set[str] = set()
    for rank, part in ranked:
        lane = rank if len(ranks) > 1 else None
        _rename(part, lane, taken)
        starts.append(len(runs))
        runs += (
            run.call if lane is None else replace(run.call, rank=lane) for run in part.calls.runs
        )
        whole.compilations += part.compilations
        whole.profiles += part.profiles
        whole.watched += part.watched
        whole.spared += part.spared
        whole.held += part.held
        whole.tunings += part.tunings
        whole.tuned_patch = whole.tuned_patch or part.tuned_patch
        whole.job = whole.job or part.job
        whole.repair = whole.repair or part.repair
        whole.limits += (limit for limit in part.limits if limit not in whole.limits)
        whole.environment = part.environment | whole.environment
        for site in part.breaks:
            whole.add_break(site)
        for finding in part.reported:
            whole.report(finding)
        for skip in part.skips:
            whole.add_skip(skip)
        for hazard in part.hazards:
            whole.add_hazard(hazard)

    def order() -> Iterator[tuple[int, int, int]]:
        for start, (_, part) in zip(starts, ranked, strict=True):
            for index, nanoseconds, started in part.calls.order():
                yield start + index, nanoseconds, started

    whole.calls = CallLog.of(runs, order())
    _merge_notes(whole, ranked, ranks)
    whole.environment.pop("process", None)
    if len(ranks) > 1:
        del whole.environment["rank"]
        # A rank that compiled nothing has no other trace in the recording.
        whole.environment["ranks"] = ",".join(map(str, ranks))
    return whole


def _rename(part: Journal, rank: int | None, taken: set[str]) -> None:
    """Every process counts its compilations from 0/0, but ids must stay apart."""
    names = {}
    for compilation in part.compilations:
        wanted = name = compilation.id if rank is None else f"rank{rank}:{compilation.id}"
        copy = 1
        while name in taken:
            copy += 1
            name = f"{wanted}.{copy}"
        taken.add(name)
        names[compilation.id] = compilation.id = name
    for compilation in part.compilations:
        compilation.previous = names.get(compilation.previous or "")
        if rank is not None:
            compilation.rank = rank
    for cache in part.held:
        cache.rename(names)
    for profile in part.profiles:
        profile.rank = profile.rank if rank is None else rank
        profile.compilations = [names.get(each, each) for each in profile.compilations]
        for timings in (profile.kernels, profile.lines, profile.modules):
            timings[:] = (replace(t, compilation=names.get(t.compilation, "")) for t in timings)
    for watched in part.watched:
        watched.rank = watched.rank if rank is None else rank
        watched.nodes = [
            replace(n, compilation=names.get(n.compilation, "")) for n in watched.nodes
        ]
    part.spared = [
        replace(spared, compilation=names.get(spared.compilation, "")) for spared in part.spared
    ]
    part.reported = [
        replace(finding, compilation=names.get(finding.compilation, ""))
        for finding in part.reported
    ]


def _merge_notes(
    whole: Journal, ranked: list[tuple[int | None, Journal]], ranks: Counter[int]
) -> None:
    owners: dict[str, list[int | None]] = {}
    for rank, part in ranked:
        for text in part.notes:
            owners.setdefault(text, []).append(rank)
    for text, of in owners.items():
        known = [rank for rank in of if rank is not None]
        everywhere = len(of) == len(ranked) or len(known) < len(of) or len(ranks) < 2
        whole.note(text if everywhere else f"On {ranks_text(known)}: {text}")

    # A child takes its rank from its parent, or from the group that it joins.
    mains = Counter(rank for rank, part in ranked if "process" not in part.environment)
    if repeated := [rank for rank in ranks if mains[rank] > 1]:
        whole.note(
            f"More than one process ran as {ranks_text(repeated)}, as after a restart or a second "
            "run into the same folder. They are shown one after the other."
        )
    elif len(ranks) < len(ranked):
        whole.note(f"This holds {len(ranked)} processes, shown one after the other.")
    if len({part.environment.get("world_size") for _, part in ranked} - {None}) > 1:
        whole.note("The files come from jobs with different numbers of ranks. Some may be stale.")
    size = as_rank(whole.environment.get("world_size", "")) or 0
    if ranks and (missing := [rank for rank in range(size) if rank not in ranks]):
        whole.note(f"The job had {size} ranks, and there is no file for {ranks_text(missing)}.")
