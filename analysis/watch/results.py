"""A watched command's results."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator

from feedbench.actors.contracts.record import NodeRecord, RunRecord
from feedbench.actors.contracts.watched import WatchedRank
from feedbench.analysis.report.advice import Advice
from feedbench.analysis.results import Results
from feedbench.analysis.text import count, duration, listed
from feedbench.analysis.watch.cell import IN_A_THREAD, WatchedCell, watched_cell
from feedbench.analysis.watch.join import loaders_in, ranks_lacking

NO_LOADER = (
    "No loader was seen. feedbench looks for batches taken from a torch DataLoader or a subclass of it, as "
    "torchdata's, WebDataset's WebLoader, Streaming's and LitData's are, in a Python 3.10 or later that inherits "
    "PYTHONPATH: so not under python -I or -E, nor in a container or on a node that the command starts."
)
_LEAST_SHARE = 0.02
_WORTH_A_NOTE = 0.05


class WatchResults(Results):
    def __init__(
        self,
        folder: str,
        run: RunRecord,
        ranks: list[WatchedRank],
        nodes: list[NodeRecord],
        script_of: Callable[[str], list[str] | None],
    ) -> None:
        """`script_of` gives a script with its arguments, which no record holds."""
        super().__init__(folder, run, [])
        names, self._ranks_lacking = Counter[str](), ranks_lacking(ranks)
        self.watched = [
            watched_cell(group, nodes, names, run.job.get("samples"), not self._ranks_lacking)
            for group in loaders_in(ranks)
        ]
        self.results = list(self.watched)
        self.run = run.model_copy(
            update={
                "cells": [each.cell for each in self.watched],
                "hardware": [node.hardware for node in nodes],
                "versions": run.versions | (ranks[0].versions if ranks else {}),
            }
        )
        whole = sum(each.pace.seconds for each in self.watched)
        for each in self.watched:
            each.is_slight = each.ranks[0].role != "training" and each.pace.stall_seconds < _WORTH_A_NOTE * whole
            each.changes = [] if each.is_slight else each.changes
        first = next(iter(self.watched), None)
        if first and first.ranks[0].role == "training" and first.is_timed:
            first.tune_command = _tune_command(first, script_of(first.ranks[0].script))
        self.advice = [  # which the page stores
            Advice(
                subject(each),
                None,
                each.cell.name,
                " ".join(waiting(each)),
                "\n".join(details(each)),
                tune_command=each.tune_command and _tune_command(each, None),
            )
            for each in self.watched
        ]

    @property
    def notes(self) -> list[str]:
        notes = [*self.run.notes, *([] if self.watched else [NO_LOADER])]
        if self._ranks_lacking:
            notes.append(
                f"This lacks {count(self._ranks_lacking, 'rank')} of the job, which took no batch or ran elsewhere. "
                "Watch each node with one shared --output-dir, and `feedbench report` on that joins them."
            )
        for each in self.watched:
            name, first = each.cell.name, each.ranks[0]
            notes += [f"{name}: {note}" for note in each.notes]
            if len(each.ranks) < first.ranks and not self._ranks_lacking:
                ranks = listed(rank.rank for rank in each.ranks)
                notes.append(f"{name}: of {first.ranks} ranks, only {ranks} took batches from it.")
            if each.pace.warm_up_seconds > _WORTH_A_NOTE * each.pace.seconds:
                notes.append(
                    f"{name}: {duration(each.pace.warm_up_seconds)} of warm-up in its first steps is left out."
                )
        return notes


def _tune_command(result: WatchedCell, script: list[str] | None) -> str:
    first, cell = result.ranks[0], result.cell
    unknown = [*([] if first.script.endswith(".py") else ["-m"]), first.script, "ARGS"]
    step = f"sleep:{float(f'{1000 * result.pace.step_seconds:.3g}'):.10f}".rstrip("0").rstrip(".")
    words = [
        "feedbench",
        "tune",
        "--script",
        shlex.join(script or unknown),
        "--step",
        step,
        "--ranks",
        str(first.ranks),
    ]
    wanted = next((each.num_workers for each in result.changes if each.num_workers), 0)
    if wanted > result.cores:  # beyond those that tune tries
        words += "--num-workers", *map(str, sorted({cell.num_workers, (cell.num_workers + wanted + 1) // 2, wanted}))
    return shlex.join(words)


def subject(result: WatchedCell) -> str:
    first, cell = result.ranks[0], result.cell
    shape = f"batch {cell.batch_size}, {count(cell.num_workers, 'worker')}, {count(cell.ranks, 'rank')}"
    return f"{first.role}: {first.settings.dataset}{f' at {first.place}' if first.place else ''}; {shape}"


def waiting(result: WatchedCell) -> Iterator[str]:
    pace, figures, first = result.pace, result.figures, result.ranks[0]
    yield (
        f"{figures['samples_per_sec']:,.0f} samples/s, over {count(pace.batches, 'batch')} in "
        f"{count(pace.passes, 'pass')} and {duration(pace.seconds)}."
    )
    if figures["tokens_per_sec"]:
        yield f"That is {figures['tokens_per_sec']:,.0f} real tokens/s, with {figures['padding_pct']:.1f}% padding."
    if not result.is_timed:
        yield IN_A_THREAD
        return
    said = f"The {'GPU' if first.on_gpu else 'loop'} waited for data {figures['data_stall_pct']:.0f}% of the time"
    if len(waits := result.waits) > 1:
        most, least = max(waits, key=waits.__getitem__), min(waits, key=waits.__getitem__)
        said += f" (rank {most} for its own batches {waits[most]:.0f}%, rank {least} {waits[least]:.0f}%)"
    yield f"{said}."
    speedup = result.diagnosis and result.diagnosis.speedup_without_stall
    if pace.once_seconds > 2 * _WORTH_A_NOTE * pace.seconds:
        stall = max(pace.stall_seconds - pace.once_seconds, 0) / pace.going_seconds
        yield (
            f"The very first batch took {duration(pace.first_batch_seconds)}. With that start left out, it waited "
            f"{stall:.0%}, at {pace.samples / pace.going_seconds:,.0f} samples/s."
        )
        speedup = speedup and speedup * pace.going_seconds / pace.seconds
    elif pace.start_seconds > pace.stall_seconds / 2 > 0.01 * pace.seconds:
        yield "Most of that was for the first batch of a pass."
    if speedup:
        yield f"A step takes {duration(pace.step_seconds)}, so with no wait it would go {speedup:,.2f}x as fast."
    if figures["gpu_util_pct"] is not None:
        yield f"NVML had the GPU busy {figures['gpu_util_pct']:.0f}% of the time."


def details(result: WatchedCell) -> Iterator[str]:
    """Lines."""
    assert result.diagnosis
    if stages := [each for each in result.diagnosis.stages[:10] if each.share >= _LEAST_SHARE]:
        yield "Where a batch's time goes:"
        for each in stages:
            yield f"{each.share:>6.0%}  {each.name}" + (
                f"  ({each.where})" if each.where and each.where not in each.name else ""
            )
    if (cores := result.diagnosis.cores_per_gpu) and cores < 1000 and not result.is_slight:
        needs = f"about {cores:.1f}" if cores >= 0.1 else "under 0.1"
        yield f"To keep up, each GPU needs {needs} cores for loading. It has {result.cores:.3g}."
    if result.changes:
        yield "What to change:"
        for number, change in enumerate(result.changes, 1):
            gain = f" At most {change.most_gain:,.2f}x." if change.most_gain else ""
            yield f"{number:>4}. {change.text}.{gain}"
    elif result.is_slight:
        yield "Its waits are under 5% of the whole run, so there is nothing to change for speed."
    elif result.is_timed and (result.figures["data_stall_pct"] or 0) <= 5:
        yield "The loader keeps up, so there is nothing to change for speed."
