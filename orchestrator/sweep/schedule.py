"""Which trials Ray Tune is given, round by round."""

import math
import random
import time
from collections import Counter
from collections.abc import Generator
from itertools import groupby
from statistics import median

from feedbench.actors.contracts.record import RunRecord
from feedbench.actors.contracts.trial import Cell, TrialSpec
from feedbench.analysis.results import shuffle_floor, standings
from feedbench.analysis.stats import race
from feedbench.analysis.stats.cells import CellResult
from feedbench.analysis.stats.choice import Contest
from feedbench.analysis.stats.diagnosis import is_fed
from feedbench.analysis.stats.gains import to_try_on_shared_transform
from feedbench.analysis.stats.layouts import layout_contests
from feedbench.analysis.stats.script_changes import LEAST_REPEATS, script_changes
from feedbench.analysis.stats.search import search
from feedbench.analysis.stats.trials import TrialSummary
from feedbench.orchestrator.console import say
from feedbench.orchestrator.plan.plan import Plan

# Yields the trials of a round, which may run side by side, and is sent their results.
Schedule = Generator[list[TrialSpec], list[TrialSummary], None]

_CLOSING_SECONDS = 4  # for the report, and for Ray to stop
_BETWEEN_TRIALS_SECONDS = 0.3
_SEARCH_SHARE, _LAYOUTS_SHARE, _PROBES_SHARE = 0.6, 0.8, 0.25  # of the budget, at most
_SHARED_TRANSFORM_REPEATS = 2
_LOADERS_KEPT = 2  # from one layout to the next


class Scheduler:
    def __init__(self, plan: Plan, run: RunRecord, trials: list[TrialSummary], on_gpu: bool, began: float) -> None:
        """`trials` grows as they end. `began` is when the command did, on the monotonic clock."""
        self._plan, self._run, self._trials, self._on_gpu = plan, run, trials, on_gpu
        self._job, self._began, self._random = plan.job, began, random.Random(plan.job.seed)

    def seconds_left(self, share: float = 1) -> float:
        return self._began + share * self._job.time_budget - _CLOSING_SECONDS - time.monotonic()

    def rounds(self, first: list[TrialSpec]) -> Schedule:
        if self._plan.command == "tune":
            yield from self._search()
        elif first:
            yield first
        while not any(trial.unfinished for trial in self._trials):
            _, contests = standings(self._run, self._trials)
            specs = self._of_a_scripts_changes(contests) or self._repeats(contests)
            if not (specs := specs or self._audits(contests) or self._on_shared_transform(contests)):
                return
            yield specs

    def _spec(self, cell: Cell, repeat: int) -> TrialSpec:
        return self._plan.spec(cell, repeat, self._on_gpu)

    def _round(self, cells: list[Cell], repeat: int) -> list[TrialSpec]:
        """In shuffled order, so that drift falls on all alike."""
        return [self._spec(cell, repeat) for cell in self._random.sample(cells, len(cells))]

    def _search(self) -> Schedule:
        """With a fixed number of repeats, the finalists get fresh ones. Otherwise a look is a cell's first repeat."""

        def space(cell: Cell) -> tuple[tuple[str, str], int]:
            return cell.data, cell.ranks

        own = [cell for cell in self._plan.cells if cell.dataset not in self._plan.layouts]
        spaces = [list(cells) for _, cells in groupby(sorted(own, key=space), space)]
        whole = _SEARCH_SHARE / (2 if self._run.script else 1)
        for number, cells in enumerate(spaces):
            layouts = [name for name, sample in self._plan.layouts.items() if sample.of == cells[0].dataset]
            yield from self._search_among(cells, whole * (number + 1 / (1 + bool(layouts))) / len(spaces))
            yield from self._try_layouts(cells, layouts, _LAYOUTS_SHARE * (number + 1) / len(spaces))

    def _search_among(self, cells: list[Cell], share: float) -> Schedule:
        """Until that share of the budget is spent."""

        def has_time() -> bool:
            return bool(self._job.repeats) or self.seconds_left(share) > 0

        looking = search(cells, shuffle_floor(self._run, cells[0].dataset), self._plan.at_once, has_time)
        looks = next(looking)
        try:
            while True:
                looks = looking.send((yield [self._look(look.cell, look.max_seconds) for look in looks]))
        except StopIteration as end:
            finalists = end.value
        for repeat in range(self._job.repeats or 0) if finalists else ():
            yield self._round(finalists, repeat)

    def _leaders(self, cells: list[Cell]) -> list[TrialSummary]:
        """Each built-in loader's fastest trial among these cells, the fastest first."""
        names = {cell.name for cell in cells if cell.is_built_in}
        timed = [
            trial for trial in self._trials if trial.cell.name in names and trial.rate and trial.audit.verdict != "fail"
        ]
        by_loader = {trial.cell.loader: trial for trial in sorted(timed, key=lambda trial: trial.rate or 0)}
        return sorted(by_loader.values(), key=lambda trial: -(trial.rate or 0))

    def _try_layouts(self, cells: list[Cell], names: list[str], share: float) -> Schedule:
        """With each loader's best settings. A cheaper transform sets the loaders apart, so the first layout has all."""
        leaders = self._leaders(cells)
        if not names or not leaders or any(is_fed(trial.figures) for trial in leaders):
            return
        settings = {trial.cell.loader: trial.cell for trial in leaders}
        loaders, seconds = list(settings), median(trial.seconds for trial in leaders) + _BETWEEN_TRIALS_SECONDS
        for done, name in enumerate(names):
            fit = int(self.seconds_left(share) * self._plan.at_once / seconds) - (len(names) - done - 1)
            if not self._job.repeats and self.seconds_left() < seconds:
                return
            chosen = [settings[loader] for loader in (loaders if self._job.repeats else loaders[: max(fit, 1)])]
            is_packed = self._plan.modalities[name].is_packed  # then workers often cost more than they bring
            alike = [
                cell
                for cell in self._plan.cells
                for like in chosen
                if cell.dataset == name
                and (cell.loader, cell.storage, cell.ranks, cell.batch_size)
                == (like.loader, like.storage, like.ranks, like.batch_size)
                and (
                    (cell.num_workers, cell.options) == (like.num_workers, like.options)
                    or (is_packed and not cell.num_workers)
                )
            ]
            if alike:
                yield from self._search_among(alike, share)
                best = [trial.cell.loader for trial in self._leaders(alike)[:_LOADERS_KEPT]]
                loaders = list(dict.fromkeys([*best, leaders[0].cell.loader]))

    def _look(self, cell: Cell, max_seconds: float | None) -> TrialSpec:
        spec = self._spec(cell, 0)
        short = {"epochs": 1, "max_seconds": max_seconds or spec.max_seconds} if self._job.epochs else {}
        changes = {"screening": True, "profile": False, "diagnose": False, **short} if self._job.repeats else {}
        return spec.model_copy(update=changes)

    def _repeats(self, contests: list[Contest]) -> list[TrialSpec]:
        """As many of the cells in doubt as there is time for. One alone would have no other to be held against."""
        if self._job.repeats:
            return []
        races = [each for layouts in layout_contests(self._run, contests) for each in layouts.races if each.cells]
        races += [each for each in contests if each.cells[0].cell.dataset not in self._plan.layouts]
        wanted = race.next_round(races, self._plan.at_once, self._plan.command == "tune")
        left, cells = self.seconds_left() - self._kept_for_probes(contests), list[Cell]()
        seconds = longest = 0.0
        for result in wanted:
            seconds, longest = seconds + _trial_seconds(result), max(longest, _trial_seconds(result))
            if max(seconds / self._plan.at_once, longest) > left:
                break
            cells.append(result.cell)
        if len(cells) < min(len(wanted), 2) or not cells:
            return []
        return self._round(cells, 1 + max(trial.repeat for trial in self._trials if not trial.probe))

    def _of_a_scripts_changes(self, contests: list[Contest]) -> list[TrialSpec]:
        """The tuned loader, the script's own, and the one without each change, side by side in whole rounds."""
        repeats = Counter(trial.cell.name for trial in self._trials if not trial.probe and not trial.screening)
        for contest in contests if self._plan.command == "tune" else ():
            changes = script_changes(contest, self._run.script, self._run.cells)
            cells = changes.to_measure() if changes else []
            fewest = min((repeats[cell.name] for cell in cells), default=math.inf)
            seconds = len(cells) * _trial_seconds(changes.tuned) / self._plan.at_once if changes else 0
            if fewest < (self._job.repeats or LEAST_REPEATS) and (self._job.repeats or seconds < self.seconds_left()):
                return self._round(cells, 1 + max(trial.repeat for trial in self._trials if not trial.probe))
        return []

    def _unaudited(self, contests: list[Contest]) -> list[CellResult]:
        winners = [contest.winner for contest in contests if contest.winner and contest.batch_size is None]
        winners = [each for each in winners if each.cell.dataset not in self._plan.layouts]
        has_had_one = {trial.cell.name for trial in self._trials if trial.probe == "audit"}
        unaudited = [each for each in winners if not each.has_whole_epoch and each.cell.name not in has_had_one]
        is_estimated = self._plan.in_place and not self._plan.in_place.counted
        return [] if self._job.epochs or is_estimated else unaudited

    def _kept_for_probes(self, contests: list[Contest]) -> float:
        """An audit is quicker than an epoch by an unknown factor, so time is kept for it unless it is hopeless."""
        if any(contest.winner and len(contest.winner.rates) < race.LEAST_REPEATS for contest in contests[:1]):
            return 0
        most = _PROBES_SHARE * self._job.time_budget
        audits = [
            2 + (each.figures["startup_sec"] or 0) + 1.2 * (each.figures["epoch_seconds"] or 0)
            for each in self._unaudited(contests)
        ]
        others = [_trial_seconds(result) for result, _ in self._untried_on_shared_transform(contests)]
        return min(sum(seconds for seconds in audits if seconds < 10 * most) + sum(others), most)

    def _audits(self, contests: list[Contest]) -> list[TrialSpec]:
        """One at a time, since each may use all the time that is left."""
        left = self.seconds_left() - sum(
            _trial_seconds(each) for each, _ in self._untried_on_shared_transform(contests)
        )
        for winner in self._unaudited(contests):
            if left > 2 + (winner.figures["startup_sec"] or 0):
                say(
                    f"{winner.cell.name} leads, at {winner.speed_in_words}. It now gets a whole epoch's audit, if "
                    "that fits in the budget. Ctrl-C keeps the answer."
                )
                return [self._plan.quick_audit(winner.cell, left - 1, self._on_gpu)]
        return []

    def _untried_on_shared_transform(self, contests: list[Contest]) -> list[tuple[CellResult, TrialSpec]]:
        done = {trial.name for trial in self._trials}
        results = filter(None, (to_try_on_shared_transform(contest) for contest in contests if not contest.batch_size))
        return [
            (result, spec)
            for result in results
            for repeat in range(1 if self._job.repeats == 1 else _SHARED_TRANSFORM_REPEATS)
            if (spec := self._plan.on_shared_transform(result.cell, repeat, self._on_gpu)) and spec.name not in done
        ]

    def _on_shared_transform(self, contests: list[Contest]) -> list[TrialSpec]:
        untried = self._untried_on_shared_transform(contests)[:1]
        return [
            spec for result, spec in untried if self._job.repeats or self.seconds_left() > _trial_seconds(result) / 2
        ]


def _trial_seconds(result: CellResult) -> float:
    return median(trial.seconds for trial in result.trials) + _BETWEEN_TRIALS_SECONDS
