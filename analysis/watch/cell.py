"""One watched loader's result, in the form of a run's cell."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any

import numpy as np

from feedbench.actors.contracts.names import OWN_DATA
from feedbench.actors.contracts.record import NodeRecord
from feedbench.actors.contracts.trial import Cell
from feedbench.actors.contracts.watched import Making, WatchedRank
from feedbench.analysis.audit.audit import Audit
from feedbench.analysis.stats import resources
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.diagnosis import Evidence, diagnose
from feedbench.analysis.stats.resources import over
from feedbench.analysis.stats.stages import stage_shares
from feedbench.analysis.stats.statistics import interval
from feedbench.analysis.stats.timing import quantiles, ratio
from feedbench.analysis.stats.tokens import token_figures
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.analysis.watch.changes import Change, Changes, Costs
from feedbench.analysis.watch.delivery import audit_of
from feedbench.analysis.watch.pace import Pace, pace_of

STEP = "the script's"
IN_A_THREAD = "A background thread takes its batches, so how long the device waited for them cannot be seen."


@dataclass(kw_only=True)
class WatchedCell(CellResult):
    ranks: list[WatchedRank]
    pace: Pace
    cores: float  # one rank's share of its node's
    changes: list[Change] = field(default_factory=list)
    is_slight: bool = False  # beside the training
    tune_command: str | None = None

    @property
    def is_timed(self) -> bool:
        """What a background thread waits for, the device need not."""
        return not any(rank.in_a_thread for rank in self.ranks)

    @property
    def waits(self) -> dict[int, float]:
        """Per cent of the time, by rank."""
        shares = (100 * seconds / self.pace.seconds for seconds in self.pace.wait_seconds)
        return dict(zip((rank.rank for rank in self.ranks), shares, strict=True)) if self.is_timed else {}

    def as_json(self) -> dict[str, Any]:
        first = self.ranks[0]
        return super().as_json() | {
            "role": first.role,
            "where": first.place,
            "timed_by": "gpu" if first.on_gpu else "host",
            "batches": self.pace.batches,
            "passes": self.pace.passes,
            "step_ms": 1000 * self.pace.step_seconds if self.is_timed else None,
            "wait_pct_by_rank": {str(rank): share for rank, share in self.waits.items()},
            "changes": [{key: getattr(each, key) for key in ("kind", "text", "most_gain")} for each in self.changes],
            "tune_command": self.tune_command,
        }


def _cell(ranks: list[WatchedRank], names: Counter[str]) -> Cell:
    """Its name leaves the settings out, so that `compare` shows what changing them did."""
    first, settings = ranks[0], ranks[0].settings
    name = re.sub(r"[^\w-]+", "-", f"{first.role}-{settings.dataset}", flags=re.ASCII)
    names[name] += 1
    return Cell(
        name=name + (f"-{names[name]}" if names[name] > 1 else ""),
        loader=f"{first.script}:{first.role}",
        dataset=OWN_DATA,
        batch_size=settings.batch_size or int(first.timeline.sizes.max()),
        num_workers=settings.num_workers,
        ranks=len(ranks),
        options=settings.model_dump(include={"prefetch_factor", "persistent_workers", "pin_memory"}),
    )


def _in_samples(rank: WatchedRank) -> WatchedRank:
    """The timeline goes by a batch's first axis. An audited pass knows better, where batches are packed."""
    line, one = rank.timeline, next(iter(rank.passes), None)
    rows = line.sizes[line.pass_numbers == one.number][: len(one.epoch.sizes)] if one else ()
    if not one or not len(rows) or abs((scale := one.epoch.sizes[: len(rows)].sum() / np.sum(rows)) - 1) < 0.01:
        return rank
    changes = {"samples": round(line.samples * scale), "sizes": line.sizes * scale}
    return rank.model_copy(update={"timeline": line.model_copy(update=changes)})


def _making(ranks: list[WatchedRank]) -> Making:
    return Making(**{name: sum(getattr(rank.making, name) for rank in ranks) for name in Making.model_fields})


def _costs(ranks: list[WatchedRank]) -> Costs:
    making, has_workers = _making(ranks), bool(ranks[0].settings.num_workers)
    batches, taking = making.batches or 1, sum(rank.taking_seconds for rank in ranks) / len(ranks) * has_workers
    cpu = max(making.process_seconds, making.cpu_seconds) / batches + taking if making.batches else 0
    return Costs((making.seconds - making.queued_seconds) / batches, making.queued_seconds / batches, cpu, taking)


def _figures(pace: Pace, audit: Audit, costs: Costs, is_timed: bool) -> dict[str, float | None]:
    rate, stall = ratio(pace.samples, pace.seconds), ratio(pace.stall_seconds, pace.seconds, 100) if is_timed else None
    return {
        "samples_per_sec": rate,
        "steady_samples_per_sec": ratio(
            pace.samples * (1 - pace.passes / pace.batches),
            pace.seconds - pace.start_seconds - pace.passes * pace.step_seconds,
        )
        if pace.batches > pace.passes
        else None,
        "data_stall_pct": stall,
        "accelerator_util_pct": None if stall is None else 100 - stall,
        "first_batch_sec": pace.start_seconds / pace.passes,
        "startup_sec": pace.first_batch_seconds,
        "elapsed_sec": pace.seconds,
        "epoch_seconds": ratio(audit.samples, rate),
        "cpu_seconds_per_sample": ratio(costs.cpu * pace.batches * len(pace.wait_seconds), pace.samples) or None,
    }


def _evidence(pace: Pace, costs: Costs, making: Making, ranks: list[WatchedRank]) -> Evidence:
    size, workers = pace.samples / pace.batches / len(ranks), ranks[0].settings.num_workers
    waits = [
        (seconds - rank.timeline.start_seconds) / pace.samples
        for seconds, rank in zip(pace.wait_seconds, ranks, strict=True)
    ]
    return Evidence(
        start_up_share=pace.start_seconds / (pace.stall_seconds or 1),
        download_share=0,
        slowest_wait=max(waits),
        others_wait=over(median, sorted(waits)[:-1]),
        step_alone_rate=ratio(pace.samples, pace.seconds - pace.stall_seconds),
        loader_alone_rate=None,
        cold_rate=None,
        transform_alone=None,
        making=costs.making / size,
        on_core=making.cpu_seconds / (making.batches or 1) / size,
        collating=0,
        handing_over=max(workers * pace.steady_wait_seconds - costs.making - costs.queued, costs.taking) / size
        if making.batches
        else 0,
        slowest_rank=ranks[waits.index(max(waits))].rank,
        in_rank=not workers,
    )


def _add_resources(result: WatchedCell, nodes: list[NodeRecord]) -> None:
    began, saved = min(rank.began for rank in result.ranks), max(rank.last_batch for rank in result.ranks)
    used = {rank.gpu_uuid for rank in result.ranks}
    series = [[each for each in node.readings if began <= each.time <= saved] for node in nodes]
    loads = [resources.cpu_pct(each[0], each[-1]) for each in series if each]
    found = resources.of_readings([each for node in series for each in node], loads, used)
    result.figures |= {"gpu_util_pct": found.gpu_util_pct, "cpu_util_pct": found.cpu_util_pct}
    if nodes:
        result.typical.hardware = " + ".join(dict.fromkeys(resources.describe(node.hardware) for node in nodes))
        result.typical.over_time = resources.over_time(nodes[0].readings, used)


def watched_cell(
    ranks: list[WatchedRank], nodes: list[NodeRecord], names: Counter[str], samples: int | None, has_all_ranks: bool
) -> WatchedCell:
    ranks = list(map(_in_samples, ranks))
    first, pace = ranks[0], pace_of([rank.timeline for rank in ranks])
    (audit, numbers), making, costs = audit_of(ranks, samples, has_all_ranks), _making(ranks), _costs(ranks)
    cell = _cell(ranks, names)
    trial = TrialSummary(
        cell, 0, False, "", pace.seconds, STEP, None, None, False, audit=audit, step_ms=quantiles(pace.periods)
    )
    trial.has_whole_epoch = "uneven_ranks" not in audit.skipped and any(
        each.epoch.stopped == "drained" for each in first.passes
    )
    cores = first.cpus / (first.local_ranks or sum(rank.host == first.host for rank in ranks))
    rates = [rate * pace.seconds / pace.going_seconds for rate in pace.part_rates]  # `compare` is of the going
    result = WatchedCell(cell, [trial], trial, ranks=ranks, pace=pace, cores=cores, rates=rates)
    result.verdict, result.findings, result.skipped = audit.verdict, audit.findings, audit.skipped
    result.notes, result.sources, result.shuffle_score = audit.notes, audit.sources, audit.shuffle_score
    result.figures |= _figures(pace, audit, costs, result.is_timed)
    result.figures |= token_figures(
        (each.epoch for rank in ranks for each in rank.passes), result.figures["samples_per_sec"]
    )
    result.interval = interval(result.rates)
    for number, counts in zip(numbers, audit.epochs, strict=True):
        seconds, stall = pace.by_pass.get(number, (None, None))
        speed = {"samples_per_sec": ratio(counts.delivered, seconds), "elapsed_sec": seconds}
        trial.epochs.append(
            asdict(counts) | speed | {"data_stall_pct": ratio(stall, seconds, 100) if result.is_timed else None}
        )
    _add_resources(result, nodes)

    handing = making.hand_over_seconds / (making.batches or 1) + costs.taking
    stages = stage_shares(
        (each for rank in ranks for each in rank.stages), handing / (handing + costs.making + costs.queued or 1)
    )
    if result.is_timed:
        has_idle_workers = any(finding.kind == "idle_workers" for finding in audit.findings)
        slowest = max(ranks, key=lambda rank: rank.timeline.wait_seconds)  # which holds the others up
        changes = Changes(pace, _costs([slowest]), stages, first.settings, cores, [rank.rank for rank in ranks])
        result.changes = changes.ranked(has_idle_workers, first.on_gpu)
    diagnosis = diagnose(
        [_evidence(pace, costs, making, ranks)],
        result.figures,
        step=STEP,
        is_built_in=False,
        ranks=len(ranks),
        workers=cell.num_workers,
        cpus=int(cores),
        more_workers_failed=not any(each.num_workers for each in result.changes),
    )
    result.diagnosis = replace(diagnosis, stages=stages)
    if not result.is_timed:
        unknown = {"speedup_without_stall": None, "cores_per_gpu": None, "step_alone_samples_per_sec": None}
        result.diagnosis = replace(result.diagnosis, bound_by="unknown", message=IN_A_THREAD, **unknown)  # type: ignore[arg-type]
    return result
